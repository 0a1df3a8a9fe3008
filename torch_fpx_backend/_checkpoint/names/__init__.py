"""Gives a file's tensors the names and shapes of a model's, by the mappings of its library."""
