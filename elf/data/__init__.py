"""A batch flows one way: source, cache, sampler, loader, feed."""
