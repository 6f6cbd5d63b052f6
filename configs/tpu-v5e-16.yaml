# A v5e slice of 16 chips: one copy of the index, in 16 shards.
platform: tpu
topology: v5e:4x4
mesh:
  data: -1
  index: 16
