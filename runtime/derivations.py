"""The polyhedral stage behind the disk cache, which keeps isl's answers so that a warm start does not import it."""

from __future__ import annotations

from collections import abc
from typing import Any

from corelane.dataflow import printer
from corelane.dataflow.mesh import Mesh
from corelane.dataflow.tile_ir import TileKernel
from corelane.polyhedral import Derivation, Mapping
from corelane.polyhedral import derive as derive_afresh
from corelane.runtime import cache
from corelane.runtime.target import Artifact


def derive(
    kernel: TileKernel,
    mesh: Mesh,
    mapping: Mapping | abc.Mapping[str, Any] | None = None,
    *,
    aliased: frozenset[str] = frozenset(),
) -> Derivation:
    # An answer is stored under its whole question, so the key only has to find a useful set of them.
    shapes = [printer.expression(size) for tensor in kernel.tensors for size in tensor.shape]
    key = cache.key("isl", *shapes, *(line for launch in kernel.launches for line in printer.body(launch.body)))
    known = cache.fetch(key)
    memo = dict(known.facts) if known else {}
    derivation = derive_afresh(kernel, mesh, mapping, aliased=aliased, memo=memo)
    if memo != (known.facts if known else {}):
        cache.store(key, Artifact({}, memo))
    return derivation
