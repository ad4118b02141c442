"""A batch flows one way: source, cache, order, transform, prefetch."""
