#!/usr/bin/env bash
# Runs one static-dist command on every host of a TPU slice. The hosts find each other by themselves.
#   tpu_slice.sh TPU_NAME ZONE decode --config=tpu-v5e-16 --index=... --requests=... --output=...
# STATIC_DIST is the program's path on the hosts, if it is not on their PATH.
set -euo pipefail

if (($# < 3)); then
  echo "usage: $0 TPU_NAME ZONE COMMAND [flags]" >&2
  exit 2
fi
name=$1 zone=$2
shift 2

# Quoted, since a shell on each host reads the line again.
line=$(printf '%q ' "${STATIC_DIST:-static-dist}" "$@")
exec gcloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker=all --command="$line"
