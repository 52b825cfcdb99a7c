"""The polyhedral stage from end to end, and its result."""

from __future__ import annotations

from collections import abc
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from corelane.dataflow import ir, walk
from corelane.dataflow.errors import ArgumentError, located
from corelane.dataflow.frontend.builder import Names
from corelane.dataflow.mesh import Mesh
from corelane.dataflow.tile_ir import TileKernel
from corelane.polyhedral.dependences import Aliases, Overlap
from corelane.polyhedral.machine import Machine
from corelane.polyhedral.mapping import Mapping, as_mapping
from corelane.polyhedral.preparation import prepare
from corelane.polyhedral.relations import Solver
from corelane.polyhedral.reuse import Plan
from corelane.polyhedral.roles import split
from corelane.polyhedral.search import Search
from corelane.polyhedral.space import Space
from corelane.polyhedral.traffic import Traffic


def derive(
    kernel: TileKernel,
    mesh: Mesh,
    mapping: Mapping | abc.Mapping[str, Any] | None = None,
    *,
    aliased: frozenset[str] = frozenset(),
    memo: MutableMapping[str, Any] | None = None,
) -> Derivation:
    """The explicit program for a tile program on a mesh.

    `aliased` names the tensors that may share memory. `memo` collects isl's answers, as JSON, and supplies them to a
    later call.
    """
    mapping, machine, solver = as_mapping(mapping), Machine(mesh), Solver({} if memo is None else memo)
    names = _names(kernel)
    rankings = []
    for launch in kernel.launches:
        prepared = prepare(kernel, launch, Aliases(aliased), solver, names, machine.capacity)
        rankings.append(Search(Space(prepared, machine, solver, names), mapping).ranked())
    launches = tuple(split(ranking[0], names) for ranking in rankings)
    overlaps = [overlap for ranking in rankings for overlap in ranking[0].space.prepared.overlaps.values()]
    flagged = {overlap.write.tensor: None for overlap in overlaps}
    tensors = {tensor: replace(tensor, overlapping=True) if tensor in flagged else tensor for tensor in kernel.tensors}
    derived = ir.Kernel(kernel.name, tuple(tensors.values()), kernel.scalars, launches, span=kernel.span)
    if flagged:
        derived = walk.with_programs(derived, lambda _, program: walk.substitute(program.body, tensors))
    warnings = tuple(_warning(overlap) for overlap in overlaps if overlap.certain)
    return Derivation(derived, mesh, tuple(rankings), warnings)


def _names(kernel: TileKernel) -> Names:
    names, bodies = Names(), tuple((*launch.blocks, *launch.body) for launch in kernel.launches)
    things = (*kernel.tensors, *kernel.scalars, *walk.find(bodies, ir.Var), *walk.find(bodies, ir.Buffer))
    for name in dict.fromkeys(thing.name for thing in things):
        names.fresh(name)
    return names


def _warning(overlap: Overlap) -> str:
    name = overlap.write.tensor.name
    if overlap.other.mode == "read":
        what = f"a block writes cells of `{name}` that another block reads at {overlap.other.statement.span}"
    else:
        what = f"several blocks write the same cells of `{name}`"
    advice = "Blocks run in any order, so the result is defined only if they agree on the values."
    return located(f"{what}\n{advice}", overlap.write.statement.span)


@dataclass(frozen=True)
class Derivation:
    kernel: ir.Kernel
    mesh: Mesh  # the one to compile it for
    rankings: tuple[list[Plan], ...]  # for each launch, the plans that did best; the first is the one in `kernel`
    warnings: tuple[str, ...]

    @property
    def plans(self) -> list[Plan]:
        return [ranking[0] for ranking in self.rankings]

    def traffic(self, scalars: abc.Mapping[str, Any] | None = None) -> tuple[int, int]:
        """The bytes that a run will read from and write to main memory. It is exact if only copies move them, and
        data decides none of those."""
        if missing := [var.name for var in self.kernel.scalars if var.name not in (scalars or {})]:
            raise ArgumentError(f"the traffic of `{self.kernel.name}` depends on `{missing[0]}`, which has no value")
        values = {var: np.asarray((scalars or {})[var.name]).astype(var.dtype.numpy)[()] for var in self.kernel.scalars}
        read = written = 0.0
        for plan in self.plans:
            traffic = Traffic(plan.space, values, exact=True)
            read += traffic.direct_reads + sum(traffic.read(*item, plan.schedule) for item in plan.reuses.items())
            written += traffic.written
        return round(read), round(written)

    @cached_property
    def account(self) -> str:
        """The mapping, and why it won."""
        return ""

    @property
    def sources(self) -> abc.Mapping[str, str]:
        """The files that `corelane build` writes for this stage, by their endings. Each is made when it is read."""
        return _Lazily({"mapping.txt": lambda: self.account})


class _Lazily(abc.Mapping[str, str]):
    def __init__(self, makers: dict[str, Callable[[], str]]) -> None:
        self._makers = makers

    def __getitem__(self, key: str) -> str:
        return self._makers[key]()

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)
