"""The timing model, handed the back end that compiles for a mesh, if we have one that can price its code."""

from __future__ import annotations

from typing import Any

from corelane.dataflow import ir, timing
from corelane.dataflow.machine.mesh import Mesh
from corelane.dataflow.stepping.translation import Scalars
from corelane.runtime.targets.registry import TARGETS


def predict(kernel: ir.Kernel, mesh: Mesh, scalars: Scalars | None = None, **options: Any) -> timing.Prediction:
    """The `options` are those of `timing.predict`."""
    offered = (TARGETS[name].prices(mesh) for name in TARGETS) if mesh.tiled else ()
    return timing.predict(kernel, mesh, scalars, back_end=next(filter(None, offered), None), **options)
