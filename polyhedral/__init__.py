"""Tile IR to dataflow IR: place blocks on cores, find the reads that they share, and split each core into roles."""

from corelane.polyhedral.derivation import Derivation, derive
from corelane.polyhedral.mapping.choices import Mapping

__all__ = ["Derivation", "Mapping", "derive"]
