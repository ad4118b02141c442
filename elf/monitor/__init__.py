"""Watching a run: meters, logs and progress."""
