"""Watching a run: the writers of its metrics, its progress, its speed, and a loss that diverges."""
