# Eight simulated devices: each request's beams in four parts, and the index in two shards.
platform: cpu
mesh:
  data: 1
  beam: 4
  index: 2
