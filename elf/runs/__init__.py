"""What the commands do with a run or a config, besides training it. Each is also a function of `elf`."""
