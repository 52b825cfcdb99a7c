"""One call of a kernel: tensors that are not on the chip go there, its launches run, and what they wrote comes back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from itertools import combinations
from typing import Any

import numpy as np

from corelane.codegen.tensix import chips
from corelane.codegen.tensix.compiler import spans
from corelane.codegen.tensix.layout import PageLayout, Paging, shard_paging
from corelane.dataflow.errors import ArgumentError, Span, warn
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.sharding import is_local
from corelane.runtime.cache import Artifact
from corelane.runtime.memory.packed import Packed, in_main_memory, with_planes
from corelane.runtime.memory.planes import PlaneView
from corelane.runtime.targets.registry import Job
from corelane.runtime.targets.tensix.board import Board, Resident, opened
from corelane.runtime.targets.tensix.images import LaunchImage, packed_arguments
from corelane.runtime.targets.tensix.pages import Array

_warned = False

last_clocks: list[int] = []
"""How long the latest kernel's launches took, in the device's clocks. Only wolfpine's cost model makes them cycles."""


def _warn_of_rounding(chip: chips.Chip, span: Span) -> None:
    global _warned
    if not _warned:
        _warned = True
        text = (
            f"{chip.title}'s matrix unit cuts float32 operands to TF32, which costs about 0.1% of the product. "
            'The kernel setting fidelity="float32" keeps every bit, but is far slower.'
        )
        warn(text, span)


def _on_host(tensor: Any) -> Array | Packed:
    return with_planes(tensor, in_main_memory) if isinstance(tensor, Packed) else in_main_memory(tensor)


class TensixExecutable:
    returns_results = True

    def __init__(self, chip: chips.Chip, job: Job, artifact: Artifact) -> None:
        self.chip, self.kernel, self.aliased = chip, job.kernel, job.aliased
        self.paging = [
            shard_paging(tensor) if is_local(tensor) else Paging(PageLayout(*axes), padding)
            for tensor, (axes, padding) in zip(job.kernel.tensors, artifact.facts["tensors"], strict=True)
        ]
        launches = zip(job.kernel.launches, artifact.facts["launches"], strict=True)
        self.images = [LaunchImage(chip, launch, facts, artifact.files) for launch, facts in launches]
        self.written = walk.written_tensors(*job.kernel.launches)
        if (place := artifact.facts["rounded"]) is not None:
            _warn_of_rounding(chip, spans(job.kernel)[place])

    def __call__(self, addresses: Sequence[int], scalars: Sequence[int | float], objects: Sequence[Any]) -> None:
        kernel = self.kernel
        if not kernel.launches:
            return
        placed = {n: item for n, item in enumerate(objects) if isinstance(item, Resident)}
        visitors = {n: _on_host(item) for n, item in enumerate(objects) if n not in placed}
        twins = self._twins(visitors)
        for n, item in placed.items():
            if not item.paging.spread.cores and item.chip.dram_banks != self.chip.dram_banks:
                raise ArgumentError(
                    f"`{kernel.tensors[n].name}` lies in {len(item.chip.dram_banks)} banks of DRAM, "
                    f"and the kernel's mesh has {len(self.chip.dram_banks)}",
                    hint="Choose the mesh for the whole script, with `corelane run --mesh`.",
                )
        cores = [core for paging in self.paging for core in paging.spread.cores]
        cores += [image.cores[-1] for image in self.images]
        rows, columns = (1 + max(core[axis] for core in cores) for axis in range(2))
        with self._opened((rows, columns), list(placed.values())) as board, ExitStack() as visit:
            for n, array in visitors.items():
                if n not in twins:
                    tensor = kernel.tensors[n]
                    placed[n] = board.allocate(
                        tensor.dtype, array.shape, self.paging[n], f"`{tensor.name}`", kernel.span
                    )
                    visit.callback(placed[n].free)
            board.check_room(kernel, self.images)
            for n in visitors.keys() - twins.keys():
                if not kernel.tensors[n].temporary or self.paging[n].padding is not None:  # which it brings along
                    board.upload(placed[n], visitors[n])
            placed |= {n: placed[first] for n, first in twins.items()}
            arguments = packed_arguments(kernel, [placed[n].start for n in range(len(objects))], scalars)
            last_clocks[:] = [self._launch(board, image, arguments) for image in self.images]
            seen = {n: array for n, array in visitors.items() if not kernel.tensors[n].temporary}
            written = [n for n, array in seen.items() if kernel.tensors[n] in self.written and 0 not in array.shape]
            results = {n: board.download(placed[n]) for n in written if self.returns_results}
        for n, values in results.items():  # with the chip given back, since a view's own tensor is on it
            (objects[n] if isinstance(objects[n], PlaneView) else visitors[n])[...] = values

    def _opened(self, grid: tuple[int, int], tensors: Sequence[Resident]) -> AbstractContextManager[Board]:
        return opened(self.chip, grid, tensors)

    def _launch(self, board: Board, image: LaunchImage, arguments: bytes) -> int:
        return board.launch(self.kernel, image, arguments)

    def _twins(self, arrays: Mapping[int, Array | Packed]) -> dict[int, int]:
        """The arguments that repeat an earlier one, and share its pages."""
        tensors, twins = self.kernel.tensors, dict[int, int]()
        for first, second in combinations([n for n in arrays if tensors[n].name in self.aliased], 2):
            a, b = (x.codes if isinstance(x, Packed) else x for x in (arrays[first], arrays[second]))
            alike = self.paging[first].spread == self.paging[second].spread
            if alike and (a.ctypes.data, a.shape, a.strides, a.dtype) == (b.ctypes.data, b.shape, b.strides, b.dtype):
                twins.setdefault(second, first)
            elif self.written & {tensors[first], tensors[second]} and np.shares_memory(a, b):
                raise ArgumentError(
                    f"`{tensors[first].name}` and `{tensors[second].name}` overlap in part, and one is written",
                    self.kernel.span,
                    "On the chip each tensor has its own pages. Pass the very same view twice, or a copy.",
                )
        return twins
