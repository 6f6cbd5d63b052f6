#!/usr/bin/env bash
# Runs one static-dist command as a Slurm job. EngineOptions given to sbatch override those below.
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

# srun answers SIGTERM by killing its tasks, and a server would lose its queue. So srun gets a process group of its
# own, and the signal goes round it: with no --batch or --full, scancel signals the tasks alone.
signal_tasks() { env -u SCANCEL_BATCH -u SCANCEL_FULL scancel --quiet --signal="$1" "$SLURM_JOB_ID" || true; }
trap 'signal_tasks TERM' TERM
if [[ $1 == serve ]]; then trap 'signal_tasks HUP' HUP; fi # it loads its checkpoint and its index anew
set -m
srun --kill-on-bad-exit=1 "$program" "$@" &
step=$!
set +m
# A trapped signal ends `wait` early.
while kill -0 "$step" 2>/dev/null; do wait "$step" || true; done
wait "$step"
