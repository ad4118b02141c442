#!/usr/bin/env bash
# Usage: launch_slurm.sh [flags] -- [train.py flags]
#
# Submits a job with one task for each GPU. It is signalled before its time limit, saves, and is requeued,
# as it is after a preemption. Any other failure, and scancel, end it.
#
#   --nodes=N           1 by default.
#   --gpus_per_node=N   8 by default. 0 for none.
#   --tasks_per_node=N  Only without GPUs. 1 by default.
#   --cpus_per_task=N   By default the partition's.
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

options=("--job-name=$name" "--nodes=$nodes" "--signal=USR1@$grace_seconds" --requeue --open-mode=append '--output=%x-%j.log')
if ((gpus_per_node)); then
  [[ -z $tasks_per_node ]] || refuse "with GPUs there is one task for each. Leave --tasks_per_node out."
  # Not --gpus-per-task: JAX expects each task to see all of its node's GPUs, and picks one.
  options+=("--ntasks-per-node=$gpus_per_node" "--gres=gpu:$gpus_per_node")
else
  options+=("--ntasks-per-node=${tasks_per_node:-1}")
fi
options+=(${cpus_per_task:+"--cpus-per-task=$cpus_per_task"} ${time:+"--time=$time"})
options+=(${partition:+"--partition=$partition"} ${extras[@]+"${extras[@]}"})

# Every task must live to give its own exit code, but none may outlive the first by more than a minute.
step=(srun --kill-on-bad-exit=0 --wait=60 ${cpus_per_task:+"--cpus-per-task=$cpus_per_task"})
script="#!/bin/bash
$(gpu_settings)
trap : TERM USR1 # outlive the tasks, which get the signal too and save
$(quoted "${step[@]}" "$python" "$root/train.py" "${train[@]}")
code=\$?
# A job that was cancelled, or that Slurm is requeuing by itself, is no longer RUNNING.
if [[ \$code == 75 && \$(squeue --noheader --jobs=\"\$SLURM_JOB_ID\" --format=%T) == RUNNING ]]; then
  if ((\${SLURM_RESTART_COUNT:-0} < $max_restarts)); then
    scontrol requeue \"\$SLURM_JOB_ID\"
  else
    echo 'Stopped again after $max_restarts restarts. Submit it again to go on.'
  fi
fi
exit \$code"

if $dry_run; then
  printf '%s\n' "$(quoted sbatch "${options[@]}") <<'END OF JOB'" "$script" 'END OF JOB'
else
  command -v sbatch >/dev/null || refuse "there is no sbatch here. Run this on the cluster's login node."
  sbatch "${options[@]}" <<<"$script"
fi
