"""Adapters that run programs written for other packages."""
