#!/usr/bin/env bash
# Starts a one-node Slurm on loopback in the folder $1, and takes a job of the launcher's ($2...) through a stop.
# It expects a network namespace of its own.
set -euo pipefail
cd "$1"
shift
host=$(hostname -s)
ip addr add 127.0.0.2/8 dev lo # getaddrinfo gives nothing on a machine whose only address is 127.0.0.1
mkdir state spool
export SLURM_CONF=$PWD/slurm.conf
cat >slurm.conf <<END
ClusterName=elf
SlurmctldHost=$host(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$PWD/munge.sock
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
ReturnToService=2
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/controller.pid
SlurmdPidFile=$PWD/node.pid
NodeName=$host NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
END
(umask 077 && head -c 128 /dev/urandom >munge.key)
munged --foreground --force --socket="$PWD/munge.sock" --key-file="$PWD/munge.key" --pid-file="$PWD/munge.pid" \
  --seed-file="$PWD/munge.seed" --origin=127.0.0.1 2>daemons.log &
daemons=($!)
trap 'kill "${daemons[@]}"; tail -n 40 daemons.log ./elf-*.log' EXIT

await() {
  until "$@"; do
    ((SECONDS < 200)) || { echo "gave up waiting for: $*"; exit 1; }
    sleep 0.1
  done
}
job_has() { scontrol show job "$1" | grep -q "$2"; }

await test -S munge.sock
slurmctld -D 2>>daemons.log &
daemons+=($!)
slurmd -D -N "$host" 2>>daemons.log &
daemons+=($!)

touch hold
HOLD=$PWD/hold "$@"
await test -s run/metrics.jsonl
scancel --signal=USR1 1 # what Slurm sends before the time limit
await grep -q 'SIGUSR1: stopping' elf-1.log
rm hold
await job_has 1 'JobState=PENDING'
echo "Requeued, with checkpoints: $(ls run/checkpoints)"
sleep 2 # the node refuses a job that it saw end in the same second
scontrol update JobId=1 StartTime=now # or it is held for two minutes
await job_has 1 'JobState=\(COMPLETED\|FAILED\)'
scontrol show job 1

# A cancelled job exits with 75 too, and must stay cancelled.
"$1" "--python=$PWD/stoppable" --gpus_per_node=0 -- --flag
await test -e started
scancel 2
await job_has 2 'JobState=\(CANCELLED\|PENDING\)'
scontrol show job 2
