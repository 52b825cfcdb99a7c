"""The polyhedral stage behind the disk cache, so that a warm start neither imports isl nor searches."""

from __future__ import annotations

from collections import abc
from contextlib import contextmanager
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.ir.tile import TileKernel
from corelane.dataflow.machine.mesh import Mesh
from corelane.polyhedral import Derivation, Mapping
from corelane.polyhedral import derive as derive_afresh
from corelane.polyhedral.derivation import identity
from corelane.runtime import cache
from corelane.runtime.cache import Artifact


@contextmanager
def remembered(key: str) -> abc.Iterator[dict[str, Any]]:
    """A memo from the disk, which goes back there if it has grown."""
    stored = cache.fetch(key)
    known = stored.facts if stored else {}
    yield (memo := dict(known))
    if memo != known:
        cache.store(key, Artifact({}, memo))


def derive(
    kernel: TileKernel,
    mesh: Mesh,
    mapping: Mapping | abc.Mapping[str, Any] | None = None,
    *,
    aliased: frozenset[str] = frozenset(),
    placements: abc.Mapping[str, ir.Placement] | None = None,
) -> Derivation:
    with remembered(cache.key("derivation", identity(kernel))) as memo:
        return derive_afresh(kernel, mesh, mapping, aliased=aliased, memo=memo, placements=placements)
