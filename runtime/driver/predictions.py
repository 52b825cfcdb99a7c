"""The timing model, handed the back end that compiles for a mesh, if we have one that can price its code."""

from __future__ import annotations

from typing import Any

from corelane.dataflow import ir, timing
from corelane.dataflow.analysis.dependence import Dependence
from corelane.dataflow.ir import walk
from corelane.dataflow.machine.mesh import Mesh
from corelane.dataflow.stepping.translation import Scalars
from corelane.runtime.targets.registry import TARGETS


def predict(kernel: ir.Kernel, mesh: Mesh, scalars: Scalars | None = None, **options: Any) -> timing.Prediction:
    """The `options` are those of `timing.predict`."""
    offered = (TARGETS[name].prices(mesh) for name in TARGETS) if mesh.tiled else ()
    return timing.predict(kernel, mesh, scalars, back_end=next(filter(None, offered), None), **options)


def data_loop(kernel: ir.Kernel) -> ir.Stmt | None:
    """A loop whose length only a run can tell. Inside a Map, not even a run's events do."""
    for program in (program for launch in kernel.launches for program in launch.programs):
        data = Dependence(program.body)
        for s, around in walk.nested(program.body):
            is_in_map = any(isinstance(outer, ir.Map) for outer, _ in around)
            if isinstance(s, ir.For | ir.While) and not is_in_map and data.is_opaque(s):
                return s
    return None
