"""A run's directory: the name and the format of everything that is stored there, and saving and reading it."""
