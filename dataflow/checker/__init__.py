"""Proves that a kernel cannot deadlock or race."""
