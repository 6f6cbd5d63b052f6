"""Jobs of several processes: joining them, supervising them, and the scripts for TPU slices and Slurm."""
