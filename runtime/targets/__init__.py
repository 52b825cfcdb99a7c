"""The targets and their registry."""
