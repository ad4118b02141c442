"""Paths, files and locks, on a local disk or in a bucket. No other package knows which of the two a path is."""
