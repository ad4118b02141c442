"""The order of events in a run: build, start and loop. Start reading at loop.py."""
