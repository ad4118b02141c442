"""The command line: flags, printing and exit codes. A command reads its flags before it imports JAX."""
