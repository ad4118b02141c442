#!/usr/bin/env bash
# Trains on a TPU VM. Run it with --help for its flags. The logic is in scripts/tpu/.
set -euo pipefail
# shellcheck source=_launch.sh
source "$(dirname "$0")/_launch.sh"

# The flags keep the current directory and all installed packages off Python's path, where they could hide a module.
"$python" -I -S -c 'import sys; sys.exit(sys.version_info < (3, 9))' ||
  refuse "this needs Python 3.9 or later as python3. It needs no packages."
entry='import sys; sys.path.append(sys.argv[1]); from scripts.tpu.main import main; sys.exit(main(sys.argv[2:]))'
exec "$python" -I -S -c "$entry" "$root" "$@"
