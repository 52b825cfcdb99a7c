"""Fused launches that leave room for the blocks which a chip's back end adds."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from corelane.dataflow.machine.mesh import Mesh
from corelane.dataflow.passes.capacity import fullest_memory
from corelane.polyhedral import Derivation, Mapping
from corelane.runtime.driver.pipeline import Compiled
from corelane.runtime.driver.session import Settings


def fitted(
    derived: Callable[[Mesh, Mapping], Derivation], mesh: Mesh, mapping: Mapping, settings: Settings
) -> Derivation:
    """If the back end's blocks overflow a core, fusion is tried with that much less memory, and then given up."""

    def excess(derivation: Derivation) -> int:
        if not mesh.tiled or not derivation.fusion or not any(group.is_fused for group in derivation.fusion.groups):
            return 0
        usage = fullest_memory(Compiled(derivation.kernel, settings, mesh).on_chip, mesh)
        return max(usage.nbytes - usage.capacity, 0) if usage else 0

    if not (missing := excess(derivation := derived(mesh, mapping))):
        return derivation
    (space, capacity), *others = mesh.memories
    if 4 * missing < capacity:  # rings grow into what is spare, so they give back only part of what is taken away
        derivation = derived(replace(mesh, memories=((space, capacity - 2 * missing), *others)), mapping)
        derivation.mesh = mesh
        if not excess(derivation):
            return derivation
    return derived(mesh, replace(mapping, fuse=False))
