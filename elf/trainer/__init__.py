"""The order of events in a run: build, restore, launch, and the loop. Start reading at loop.py."""
