#!/usr/bin/env bash
# Runs one static-dist command as a Slurm job. Options given to sbatch override those below.
#   sbatch --nodes=4 slurm.sbatch decode --config=gpu-8 --index=... --requests=... --output=...
# JAX gives a Slurm task the GPU of its local rank, so there is one task a GPU, and each sees all of the node's.
#SBATCH --job-name=static-dist
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
set -euo pipefail

exec srun --kill-on-bad-exit=1 "${STATIC_DIST:-static-dist}" "$@"
