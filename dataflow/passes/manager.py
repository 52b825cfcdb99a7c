"""The pass manager: it runs a list of passes, and can verify and keep the IR after each."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

from corelane.dataflow import ir
from corelane.dataflow.ir import printer
from corelane.dataflow.machine.mesh import Mesh

PASS = "pass "  # starts the name of a file with the IR after a pass


@dataclass(kw_only=True)
class PassContext:
    """What the passes of one compilation share. A back end subclasses it to carry its own decisions."""

    notes: list[str] = field(default_factory=list)  # the build report: what a pass did, or why it declined
    listings: bool = False
    files: dict[str, bytes] = field(default_factory=dict)  # by their names' endings; `listings` adds each pass's IR


@dataclass
class MeshContext(PassContext):
    mesh: Mesh


Context = TypeVar("Context", bound=PassContext)
Pass: TypeAlias = Callable[[ir.Kernel, Context], ir.Kernel | None]
"""It goes by its function's name. One that only checks or plans returns None."""


def run_passes(kernel: ir.Kernel, passes: Iterable[Pass[Context]], context: Context) -> ir.Kernel:
    for each in passes:
        if (changed := each(kernel, context)) is not None:
            kernel = changed
            if os.environ.get("CORELANE_VERIFY"):
                from corelane.dataflow.ir.verify import verify

                verify(kernel, f"after {each.__name__}")
            if context.listings:
                context.files[f"{PASS}{each.__name__}.ir"] = printer.kernel(kernel).encode()
    return kernel
