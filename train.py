"""The same as `elf train`."""

import sys

from elf.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
