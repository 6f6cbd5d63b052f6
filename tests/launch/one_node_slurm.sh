#!/usr/bin/env bash
# Runs a command beside a Slurm cluster of one node, whose configuration, key, state and logs are in FOLDER.
#   unshare --net --uts --pid --fork --kill-child --mount-proc one_node_slurm.sh FOLDER COMMAND...
# In those namespaces there is no network but loopback, and the daemons end when this script does.
set -euo pipefail
if (($$ != 1)); then
  echo "run this under unshare, as its first lines say" >&2
  exit 2
fi
folder=$1
shift
ip link set lo up
# Slurm resolves addresses with AI_ADDRCONFIG, which finds none on a host whose only address is 127.0.0.1.
ip address add 127.0.0.2/8 dev lo
hostname localhost

mkdir -p "$folder"/{state,spool}
export SLURM_CONF=$folder/slurm.conf
# The node claims the CPUs, memory and GPUs that slurm.sbatch asks for. Files stand for the GPUs.
cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$folder/munge.socket
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
SlurmctldLogFile=$folder/slurmctld.log
SlurmdLogFile=$folder/slurmd.log
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=32 RealMemory=262144 Gres=gpu:8
PartitionName=test Nodes=localhost Default=YES State=UP
END
touch "$folder"/gpu{0..7}
echo "Name=gpu File=$folder/gpu[0-7]" >"$folder/gres.conf"

mungekey --create --keyfile="$folder/munge.key"
munged --force --key-file="$folder/munge.key" --socket="$folder/munge.socket" --pid-file="$folder/munge.pid" \
  --log-file="$folder/munge.log" --seed-file="$folder/munge.seed"
slurmctld
slurmd
while ((SECONDS < 30)); do
  if [[ $(sinfo --noheader --format=%t) == idle ]]; then
    "$@"
    exit
  fi
  sleep 0.5
done
tail "$folder"/*.log >&2
exit 1
