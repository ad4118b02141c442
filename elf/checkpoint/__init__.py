"""Saving and reading checkpoints."""
