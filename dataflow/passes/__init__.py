"""Kernel-to-kernel transformations, and the static checks between them."""
