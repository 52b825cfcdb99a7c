"""Machines: hardware files and their reader, the mesh with its routers and links, and the cost of a statement."""
