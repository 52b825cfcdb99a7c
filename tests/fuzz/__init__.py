"""A differential fuzzer: random programs run on Corelane's targets, and as plain Python on NumPy arrays."""
