# One device.
platform: cpu
mesh:
  data: 1
  index: 1
