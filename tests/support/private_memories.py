"""What the tests of meshes with private memories share."""

from contextlib import contextmanager

import pytest

from corelane.dataflow import ir
from corelane.dataflow.checker import proof
from corelane.dataflow.stepping import named_scalars, trace
from corelane.runtime.driver.session import PROCESS, Settings

GRIDS = [(4, 4), (2, 3)]


def sunmmio(grid):
    return "llvm -mcpu=sunmmio-a4e -mattr=device_mesh_nrow_{},device_mesh_ncol_{}".format(*grid)


@contextmanager
def proved(target="host"):
    """Collects the launches made inside it, and asserts that the checker proves each."""
    launches = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PROCESS, "defaults", Settings(target, check=False))
        patch.setattr(PROCESS, "observers", [launches.append])
        yield launches
    assert launches
    for launch in launches:
        verdict = proof.check(launch.compiled.kernel, named_scalars(launch.compiled.kernel, launch.scalars))
        assert verdict.status == "proved", verdict.error or verdict.reason


def events(launch):
    return trace(launch.compiled.kernel, named_scalars(launch.compiled.kernel, launch.scalars))


def foreign_accesses(launch):
    """How many times a core touches a tensor outside its own shard, and how many times it touches one at all."""
    accesses = [(e.core, a) for e in events(launch) for a in e.accesses if isinstance(a.memory, ir.Tensor)]
    return sum((a.origin[:2], a.extents[:2]) != (core, (1, 1)) for core, a in accesses), len(accesses)


def link_bytes(launch):
    """The bytes that cross links, counted once for each link on a send's way to its receivers."""
    fabric, total = launch.compiled.mesh.fabric, 0
    for event in events(launch):
        if event.kind == "send":
            receivers = [fabric.place[core] for core in event.cores.members()]
            total += event.nbytes * len(list(fabric.tree(fabric.place[event.core], receivers)))
    return total
