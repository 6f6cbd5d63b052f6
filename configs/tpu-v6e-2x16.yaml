# Two v6e slices of 16 chips: each slice holds one copy of the index.
platform: tpu
topology: v6e:4x4
slices: 2
mesh:
  data: -1
  index: 16
