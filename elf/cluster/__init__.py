"""The processes of a run: its peers, its children, and the signals and timers that stop it."""
