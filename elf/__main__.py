from elf.cli.main import script

script()
