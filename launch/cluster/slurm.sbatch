#!/usr/bin/env bash
# Runs one static-dist command as a Slurm job. Options given to sbatch override those below.
#   sbatch --nodes=4 slurm.sbatch decode --config=gpu-8 --index=... --requests=... --output=...
# JAX gives a Slurm task the GPU of its local rank, so there is one task a GPU, and each sees all of the node's.
# STATIC_DIST is the program's path on the nodes, if it is not on the PATH that sbatch was given.
#SBATCH --job-name=static-dist
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --mem=128G
set -euo pipefail

program=${STATIC_DIST:-static-dist}
case ${1:-} in
  decode | serve | evaluate | build) ;; # their tasks share one piece of work
  *) exec "$program" "$@" ;;            # once, on the first node: each task would repeat an update
esac

# In Slurm 22.05, srun does not take this from the job.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-1}
exec srun --kill-on-bad-exit=1 "$program" "$@"
