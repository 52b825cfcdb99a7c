"""Kernels inside a ttnn program: Metalium owns the chip, and our code is its guest."""
