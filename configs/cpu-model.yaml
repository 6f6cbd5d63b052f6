# Eight simulated devices: a checkpoint's weights in four parts, and the index in two shards.
platform: cpu
mesh:
  data: 1
  index: 2
  model: 4
