"""Corelane: a dataflow compiler for machines made of a grid of cores."""
