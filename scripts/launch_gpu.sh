#!/usr/bin/env bash
# Usage: launch_gpu.sh [flags] -- [train.py flags]
#
# Trains on this machine's GPUs, without a scheduler. For several machines, run it on each.
# A run that exits with 75 is started again, unless the signal was sent to this script, which passes it on.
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
if $dry_run; then
  printf '%s\n' "$(gpu_settings)" "$(quoted "${command[@]}")"
  exit 0
fi

eval "$(gpu_settings)"
child='' is_stopping=false
pass_on() {
  is_stopping=true
  [[ -z $child ]] || kill -s "$1" "$child" 2>/dev/null || true
}
trap 'pass_on TERM' TERM HUP
trap 'pass_on INT' INT
trap 'pass_on USR1' USR1

for ((restarts = 0; ; restarts++)); do
  set -m # in a group of its own, or one Ctrl-C would reach it twice
  "${command[@]}" </dev/null &
  child=$!
  set +m
  # A trap ends `wait` early.
  until wait "$child" && code=0 || code=$?; ! kill -0 "$child" 2>/dev/null; do :; done
  ((code <= 128)) || { wait "$child" && code=0 || code=$?; }
  if ((code != 75)) || $is_stopping; then exit "$code"; fi
  ((restarts < max_restarts)) || { say "stopped again after $restarts restarts. Run it again to go on."; exit 75; }
  say "the run was stopped and saved. Restart $((restarts + 1)) of $max_restarts."
done
