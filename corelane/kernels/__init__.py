"""Internal: kernels as Python callables."""
