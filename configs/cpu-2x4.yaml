# Eight simulated devices: two copies of the index, of four shards each.
platform: cpu
mesh:
  data: 2
  index: 4
