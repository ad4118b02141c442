"""The command line: flags, printing and exit codes. Each command parses its flags before it imports JAX."""
