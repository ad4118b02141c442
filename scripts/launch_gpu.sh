#!/usr/bin/env bash
# Usage: launch_gpu.sh [flags] -- [train.py flags]
#
# Trains on this machine's GPUs, without a scheduler. For several machines, run it on each.
# It restarts a run that was stopped, that failed or that lost a host. It does not after exit 2, after two restarts
# in a row that saved no new checkpoint, or after a signal to this script, which passes it on.
#
#   --coordinator=HOST:PORT  The first machine's address, and a free port there.
#   --num_processes=N        How many machines there are.
#   --process_id=I           Which of them this is, from 0.
#   --max_restarts=N         3 by default.
#   --python=PATH            By default the checkout's .venv, or python3.
#   --dry_run                Prints what it would run.
set -euo pipefail
# shellcheck source=_launch.sh
source "$(dirname "$0")/_launch.sh"

coordinator='' num_processes='' process_id='' max_restarts=3
parse "$@"
need_numbers max_restarts
command=("$python" "$root/train.py" "${train[@]}")
if [[ $coordinator$num_processes$process_id ]]; then
  [[ $coordinator ]] || refuse "--coordinator, --num_processes and --process_id go together. Give all three."
  need_numbers num_processes process_id
  command+=("--coordinator=$coordinator" "--num_processes=$num_processes" "--process_id=$process_id")
fi
has_peers=false
if ((${num_processes:-1} != 1)); then
  has_peers=true
  ((process_id < num_processes)) || refuse "--process_id is $process_id, but $num_processes processes count from 0."
  if ! [[ $coordinator =~ .:0*([1-9][0-9]{0,4})$ ]] || ((BASH_REMATCH[1] > 65535)); then
    refuse "--coordinator is '$coordinator'. Write it as HOST:PORT, such as node0:8476."
  fi
fi
if $dry_run; then
  printf '%s\n' "$(gpu_settings)" "$(quoted "${command[@]}")"
  exit 0
fi
command -v "$python" >/dev/null || refuse "there is no program '$python'. Give --python the Python that has elf."

eval "$(gpu_settings)"
eval "$(restart_rule)"

child='' has_held_signal=false is_stopping=false
pass_on() {
  is_stopping=true
  if [[ $child ]]; then kill -s "$1" -- "$child" 2>/dev/null || true; else has_held_signal=true; fi
}
trap 'pass_on TERM' TERM HUP
trap 'pass_on INT' INT
trap 'pass_on USR1' USR1

# Runs a command and returns its exit code. Signals go to its process, or with `group` to all of its processes.
supervise() {
  local target=$1 pid status=0
  shift
  set -m # It gets a group of its own, or one Ctrl-C would reach it twice.
  "$@" </dev/null &
  pid=$!
  set +m
  if [[ $target == group ]]; then child=-$pid; else child=$pid; fi
  if $has_held_signal; then pass_on TERM; fi # It came between two commands.
  # A trap ends `wait` early.
  until wait "$pid" && status=0 || status=$?; ! kill -0 "$pid" 2>/dev/null; do :; done
  ((status <= 128)) || { wait "$pid" && status=0 || status=$?; }
  child=''
  # A killed run may leave a loader's workers behind, and they would hold on to the GPUs.
  ((status == 0 || status == 75)) || kill -s KILL -- "-$pid" 2>/dev/null || true
  return "$status"
}

# Returns whether this machine is in favour of that restart.
wants_restart() {
  if ((code == 2)) || $is_stopping; then return 1; fi
  if (($1 > max_restarts)); then
    say "the run ended with $code, and --max_restarts=$max_restarts is used up. Run this again to go on."
    return 1
  fi
  # Only the first machine looks at the workdir, since two might see different things there.
  ((${process_id:-0} != 0)) || supervise group is_worth_restarting "$1"
}

for ((restart = 1; ; restart++)); do
  supervise process "${command[@]}" && code=0 || code=$?
  if ((code == 0)) || $is_check; then exit "$code"; fi
  wants_restart "$restart" && vote=yes || vote=no
  if $has_peers; then
    say "the run ended with $code. Waiting for the other machines, to decide together. Ctrl-C stops waiting."
    supervise group "$python" "$root/scripts/_vote.py" "$coordinator" "$num_processes" "$process_id" "$vote" || vote=no
  fi
  if [[ $vote == no ]] || $is_stopping; then exit "$code"; fi
  say "the run ended with $code. Restart $restart of $max_restarts."
done
