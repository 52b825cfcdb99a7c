"""Fusion: consecutive launches as the stages of one, joined by semaphores and by tensors in local memory."""
