"""`elf train --check`, which tries a cluster with a run's own code and then leaves no trace.

Each host has two processes. The worker makes the checks. The supervisor prints them, and never loads JAX. So it can
still name the failure, remove the scratch folder and exit with 1 when the worker hangs in a collective or is aborted.
"""
