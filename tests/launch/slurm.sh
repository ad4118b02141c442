#!/usr/bin/env bash
# Starts a one-node Slurm on loopback in the folder $1, and runs the shell text $2 there with the functions below.
# It expects a network namespace of its own.
# shellcheck disable=SC2317 # Only that text calls some of the functions.
set -euo pipefail
cd "$1"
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
trap 'kill "${daemons[@]}"; tail -n 40 daemons.log ./elf-*.log >&2' EXIT

await() {
  until "$@"; do
    ((SECONDS < 200)) || { echo "gave up waiting for: $*"; exit 1; }
    sleep 0.1
  done
}

job_has() { scontrol show job "$1" | grep -qE "$2"; }

# Waits for the job's restart with this number, and lets it begin. Slurm would hold it back for two minutes.
release() {
  await job_has "$1" "Restarts=$2|JobState=(FAILED|COMPLETED)"
  job_has "$1" "Restarts=$2"
  await job_has "$1" JobState=PENDING
  sleep 2 # The node refuses a job that it saw end in the same second.
  scontrol update JobId="$1" StartTime=now
}

# Waits until the job has ended or has been requeued once more, and prints how.
report() {
  await job_has "$1" "JobState=(COMPLETED|FAILED|CANCELLED)|Restarts=$((${2:-0} + 1))"
  echo "Job $1: $(scontrol show job "$1" | grep -oE '\b(JobState|Restarts)=\w+' | xargs)"
}

await test -S munge.sock
slurmctld -D 2>>daemons.log &
daemons+=($!)
slurmd -D -N "$host" 2>>daemons.log &
daemons+=($!)

eval "$2"
