#!/usr/bin/env bash
# Runs one static-dist command on a TPU slice, or on several slices of one zone as one job.
#   tpu_slice.sh NAME[,NAME...] ZONE install 'static_dist-VERSION-py3-none-any.whl[tpu,models]'
#   tpu_slice.sh NAME[,NAME...] ZONE decode --config=tpu-v5e-16 --index=... --requests=... --output=...
# Paths are those on the hosts. STATIC_DIST is the program's path there, if `install` did not put it there.
#
# What is in single quotes below is for the hosts' shells to expand.
# shellcheck disable=SC2016
set -euo pipefail

if (($# < 3)); then
  echo "usage: $0 NAME[,NAME...] ZONE COMMAND [flags]" >&2
  exit 2
fi
IFS=, read -ra slices <<<"$1"
zone=$2
command=$3
shift 3

# A TPU VM's own Python is too old, so uv makes an environment with a newer one.
install_line() {
  printf '%s' 'python3 -m pip install --quiet --upgrade --target ~/.static-dist/uv uv && '
  printf '%s' '~/.static-dist/uv/bin/uv venv --quiet --allow-existing --python 3.12 ~/.static-dist/env && '
  printf '%s' '~/.static-dist/uv/bin/uv pip install --reinstall-package static-dist --python ~/.static-dist/env'
  printf ' %q' "$@"
}

# ssh starts no login shell, so nothing in a user's home is on its PATH.
program_line() {
  printf '%s' 'PATH=~/.static-dist/env/bin:$PATH:~/.local/bin; exec'
  printf ' %q' "${STATIC_DIST:-static-dist}" "$command" "$@"
}

# gcloud runs a command again when its connection breaks. That would repeat an update, or start a worker whose
# job has ended, so a second start on a host fails at once.
once_line() {
  printf 'mkdir "${TMPDIR:-/tmp}/static-dist-%s" 2>/dev/null' "$(date +%s)-$$-$RANDOM"
  printf '%s' ' || { echo "static-dist: the connection was lost; the command is not run twice" >&2; exit 1; }; '
}

workers=all
coordinator=
case $command in
  install)
    if (($# == 0)); then
      echo "$0: install needs what to install, such as the path of a wheel on the hosts, with [tpu]" >&2
      exit 2
    fi
    line=$(install_line "$@")
    ;;
  build) line=$(program_line "$@") ;;
  decode | serve | evaluate)
    line=$(once_line)$(program_line "$@")
    if ((${#slices[@]} > 1)); then
      coordinator=$(gcloud compute tpus tpu-vm describe "${slices[0]}" --zone="$zone" \
        --format='value(networkEndpoints[0].ipAddress)')
      : "${coordinator:?gcloud gives no address for ${slices[0]}}"
    fi
    ;;
  *) # once: each host would repeat an update
    line=$(once_line)$(program_line "$@")
    slices=("${slices[0]}")
    workers=0
    ;;
esac

# Each gcloud gets a process group of its own, so that it can be stopped together with every ssh that it starts.
running=()
stop() {
  for group in ${running[@]+"${running[@]}"}; do kill -TERM -- "-$group" 2>/dev/null || true; done
}
trap stop EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 143' TERM
set -m
for number in "${!slices[@]}"; do
  settings=
  if [[ $coordinator ]]; then
    settings=$(printf 'export MEGASCALE_COORDINATOR_ADDRESS=%q MEGASCALE_PORT=8081' "$coordinator")
    settings+=" MEGASCALE_NUM_SLICES=${#slices[@]} MEGASCALE_SLICE_ID=$number; "
  fi
  # With a terminal (-tt), a host hangs up on its command when ssh ends. Without one, the command would go on.
  gcloud compute tpus tpu-vm ssh "${slices[number]}" --zone="$zone" --worker="$workers" --ssh-flag=-tt \
    --command="$settings$line" </dev/null &
  running+=($!)
done
set +m

# The first slice that fails ends the job. `wait -n` would do this, but the bash of macOS lacks it.
while ((${#running[@]})); do
  sleep 0.2
  for number in "${!running[@]}"; do
    if ! kill -0 "${running[number]}" 2>/dev/null; then
      wait "${running[number]}"
      unset "running[number]"
    fi
  done
done
