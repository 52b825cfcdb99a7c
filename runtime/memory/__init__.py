"""Tensors as the runtime sees them, whichever library made them."""
