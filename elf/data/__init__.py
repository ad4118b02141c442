"""Takes a run's data from its files to the devices.

`pipeline` sets it up: `resolve` finds each source's shards, and `dataset` and `preparing` bring them through the cache.
A batch then flows one way: `sampler` chooses the examples, `loader` reads them, and `feed` puts them on the devices.
"""
