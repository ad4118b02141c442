# The body of the batch script. launch_slurm.sh defines command, is_check, max_restarts and is_worth_restarting.
# shellcheck shell=bash disable=SC2154,SC2317

restarts=${SLURM_RESTART_COUNT:-0}

is_within_limit() {
  (($1 <= max_restarts)) && return
  echo "elf: the run is not restarted, because --max_restarts=$max_restarts is used up. Submit it again to go on."
  return 1
}

# Prints one of squeue's fields for this job. A busy controller may not answer at first.
job_field() {
  local answer
  for _ in 1 2 3 4 5; do
    answer=$(squeue --noheader --jobs="$SLURM_JOB_ID" --Format="$1") && break
    sleep 10
  done
  echo "${answer// /}"
}

# Slurm also requeues by itself, after a preemption or a node's failure, so the rules are checked here too.
if ((restarts > 0)); then
  is_within_limit "$restarts" && is_worth_restarting "$restarts" || exit 1
fi

# Runs as each task. srun reports only the highest exit code, so the abort of another task would hide a 2.
run_task() {
  "$@" &
  local pid=$! code
  # Where Slurm tracks jobs with cgroups, it signals only this shell.
  trap 'kill -s TERM "$pid"' TERM INT
  trap 'kill -s USR1 "$pid"' USR1
  while kill -0 "$pid" 2>/dev/null; do wait "$pid"; done # A trap ends `wait` early.
  wait "$pid"
  code=$?
  ((code != 2)) || scontrol update JobId="$SLURM_JOB_ID" Requeue=0
  return "$code"
}

trap : TERM USR1 # This script outlives the tasks, which get the signal too and save.
# Every task must live to give its own exit code, but none may outlive the first by more than a minute.
# Some releases of srun do not inherit the job's CPUs per task.
srun --kill-on-bad-exit=0 --wait=60 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
  bash -c "$(declare -f run_task); run_task \"\$@\"" task "${command[@]}"
code=$?
if ((code == 0 || code == 2)) || $is_check; then exit "$code"; fi

# A job that was cancelled, or that Slurm is requeuing by itself, is no longer RUNNING.
[[ $(job_field State) == RUNNING ]] || exit "$code"
if [[ $(job_field Requeue) == 0 ]]; then
  echo "elf: the run is not restarted, because a task exited with 2 or the job may not be requeued."
  exit "$code"
fi
is_within_limit $((restarts + 1)) || exit "$code"
# After a stop the time limit is near, so the look at the workdir is left to the next turn.
((code == 75)) || is_worth_restarting $((restarts + 1)) || exit "$code"
echo "elf: the run ended with $code. Restart $((restarts + 1)) of $max_restarts."
scontrol requeue "$SLURM_JOB_ID"
exit "$code"
