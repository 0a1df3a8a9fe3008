"""fpx.load: finds a model's files and its config, builds it, and loads its weights."""
