"""Decoupling access from execution: a block's accesses to tensors become copies that can leave the compute program."""
