# A v6e slice of 256 chips: 16 copies of the index, of 16 shards each.
platform: tpu
topology: v6e:16x16
mesh:
  data: -1
  index: 16
