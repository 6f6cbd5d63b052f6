# Eight simulated devices: one copy of the index, in eight shards.
platform: cpu
mesh:
  data: 1
  index: 8
