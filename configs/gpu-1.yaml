# One GPU.
platform: gpu
mesh:
  data: 1
  index: 1
