# Hosts of eight GPUs: each host holds one copy of the index.
platform: gpu
mesh:
  data: -1
  index: 8
