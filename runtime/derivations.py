"""The polyhedral stage behind the disk cache, so that a warm start neither imports isl nor searches."""

from __future__ import annotations

from collections import abc
from typing import Any

from corelane.dataflow.mesh import Mesh
from corelane.dataflow.tile_ir import TileKernel
from corelane.polyhedral import Derivation, Mapping
from corelane.polyhedral import derive as derive_afresh
from corelane.polyhedral.derivation import identity
from corelane.runtime import cache
from corelane.runtime.target import Artifact


def derive(
    kernel: TileKernel,
    mesh: Mesh,
    mapping: Mapping | abc.Mapping[str, Any] | None = None,
    *,
    aliased: frozenset[str] = frozenset(),
) -> Derivation:
    key = cache.key("derivation", identity(kernel))
    known = cache.fetch(key)
    memo = dict(known.facts) if known else {}
    derivation = derive_afresh(kernel, mesh, mapping, aliased=aliased, memo=memo)
    if memo != (known.facts if known else {}):
        cache.store(key, Artifact({}, memo))
    return derivation
