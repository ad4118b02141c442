"""The whole config, assembling a run from it, and the loop."""
