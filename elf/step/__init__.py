"""The train state, and the pure functions that train and evaluate it."""
