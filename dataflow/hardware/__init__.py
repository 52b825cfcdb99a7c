"""Descriptions of chips: the built-in files, their reader, and the routers and links that they lay out."""
