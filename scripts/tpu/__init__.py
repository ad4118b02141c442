"""The TPU launcher, which launch_tpu.sh starts. It needs only the standard library of Python 3.9 or later."""
