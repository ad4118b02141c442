"""The same as `elf train`."""

from elf.cli.main import script

if __name__ == "__main__":
    script("train")
