"""The helpers that programs in the early dialect import."""
