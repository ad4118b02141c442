"""The command line. Each command is a file or a folder, whose `main` parses its flags before it imports JAX."""
