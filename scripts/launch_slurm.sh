#!/usr/bin/env bash
# Usage: launch_slurm.sh [flags] -- [train.py flags]
#
# Submits a job with one task for each GPU. It is signalled before its time limit, saves, and is requeued, as it is
# after a preemption, a failure or the loss of a host. It ends after exit 2, after two restarts in a row that saved no
# new checkpoint, and after scancel. With train.py's --check, this script waits for the job and prints its log.
#
#   --nodes=N           1 by default.
#   --gpus_per_node=N   8 by default. 0 for none.
#   --tasks_per_node=N  Only without GPUs. 1 by default.
#   --cpus_per_task=N   By default the partition's, which is usually one.
#   --time=LIMIT        For each turn, as sbatch takes it. By default the partition's.
#   --partition=NAME    By default the cluster's.
#   --name=NAME         The job's name: elf by default. Its log is NAME-JOB.log.
#   --grace_seconds=N   How long before the limit to start saving. 300 by default.
#   --max_restarts=N    100 by default.
#   --extra=OPTION      Another option for sbatch, such as --extra=--account=lab. It may be repeated.
#   --python=PATH       By default the checkout's .venv, or python3.
#   --dry_run           Prints the command and the batch script.
set -euo pipefail
# shellcheck source=_launch.sh
source "$(dirname "$0")/_launch.sh"

nodes=1 gpus_per_node=8 tasks_per_node='' cpus_per_task='' time='' partition='' name=elf
grace_seconds=300 max_restarts=100
parse "$@"
need_numbers nodes gpus_per_node grace_seconds max_restarts ${tasks_per_node:+tasks_per_node} ${cpus_per_task:+cpus_per_task}

# Prints a time limit in whole minutes, rounded up as Slurm does. It prints 0 for no limit, or for an unknown form.
minutes_of() {
  local days=0 hours=0 minutes=0 seconds=0
  if [[ $1 =~ ^[0-9]+-[0-9]+(:[0-9]+){0,2}$ ]]; then
    IFS=-: read -r days hours minutes seconds <<<"$1"
  elif [[ $1 =~ ^[0-9]+:[0-9]+:[0-9]+$ ]]; then
    IFS=: read -r hours minutes seconds <<<"$1"
  elif [[ $1 =~ ^[0-9]+(:[0-9]+)?$ ]]; then
    IFS=: read -r minutes seconds <<<"$1"
  fi
  echo $(((10#$days * 24 + 10#$hours) * 60 + 10#${minutes:-0} + (10#${seconds:-0} + 59) / 60))
}

options=("--job-name=$name" "--nodes=$nodes" --open-mode=append '--output=%x-%j.log')
if $is_check; then
  options+=(--no-requeue --wait --parsable)
else
  options+=("--signal=USR1@$grace_seconds" --requeue)
  limit=$(minutes_of "$time")
  if ((limit > 0 && limit * 60 <= grace_seconds + 60)); then
    refuse "--time=$time leaves no time to train. The signal to stop comes --grace_seconds=$grace_seconds before" \
      "the limit, and Slurm may send it 60 s earlier still. Raise --time, or lower --grace_seconds."
  fi
fi
if ((gpus_per_node)); then
  [[ -z $tasks_per_node ]] || refuse "with GPUs there is one task for each. Leave --tasks_per_node out."
  # Not --gpus-per-task: JAX expects each task to see all of its node's GPUs, and picks one.
  options+=("--ntasks-per-node=$gpus_per_node" "--gres=gpu:$gpus_per_node")
else
  options+=("--ntasks-per-node=${tasks_per_node:-1}")
fi
options+=(${cpus_per_task:+"--cpus-per-task=$cpus_per_task"} ${time:+"--time=$time"})
options+=(${partition:+"--partition=$partition"} ${extras[@]+"${extras[@]}"})

asks_for_cpus=' (--cpus-per-|--exclusive|-c)'
if ! [[ " ${options[*]}" =~ $asks_for_cpus ]]; then
  say "warning: on most clusters each task now gets one CPU, which its loader, compiler and saves must share." \
    "Set --cpus_per_task to a node's CPUs divided by its tasks."
fi

script="#!/bin/bash
$(gpu_settings)
$(restart_rule)
max_restarts=$max_restarts
is_check=$is_check
command=($(quoted "$python" "$root/train.py" "${train[@]}"))
$(cat "$root/scripts/_slurm_job.sh")"

if $dry_run; then
  printf '%s\n' "$(quoted sbatch "${options[@]}") <<'END OF JOB'" "$script" 'END OF JOB'
  exit 0
fi
command -v sbatch >/dev/null || refuse "there is no sbatch here. Run this on the cluster's login node."
refusal='sbatch did not take the job. Its message above says why.'
if ! $is_check; then
  sbatch "${options[@]}" <<<"$script" || refuse "$refusal"
  exit 0
fi

say "waiting for the check to get its nodes and to end. Its log is $name-JOB.log."
job=$(sbatch "${options[@]}" <<<"$script") && code=0 || code=$?
[[ $job ]] || refuse "$refusal"
job=${job%%;*} # The cluster's name may follow the number.
cat -- "$name-$job.log" || say "the log is elsewhere. 'scontrol show job $job' gives its place."
((code == 0 || code == 2)) || code=1
exit "$code"
