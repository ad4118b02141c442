import sys

from elf.cli.main import main

sys.exit(main())
