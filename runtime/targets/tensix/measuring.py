"""A run with time stamps on a Tensix chip or its simulator. The logs take the L1 that the launch leaves free."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from corelane.codegen.llvm.stamps import LAST, LOGS, Track
from corelane.codegen.tensix import chips
from corelane.codegen.tensix.compiler import compile_kernel
from corelane.codegen.tensix.layout import Paging
from corelane.dataflow.errors import CapacityError
from corelane.runtime.cache import Artifact
from corelane.runtime.targets import recordings
from corelane.runtime.targets.measurable import Call
from corelane.runtime.targets.recordings import LaunchLogs, Logbook, Recording
from corelane.runtime.targets.registry import Job
from corelane.runtime.targets.tensix.board import Board, Resident, opened
from corelane.runtime.targets.tensix.images import LaunchImage
from corelane.runtime.targets.tensix.launcher import TensixExecutable

_MOST_RECORDS = 20_000  # of one log
_ALIGNMENT = 64


class _StampedExecutable(TensixExecutable):
    returns_results = False

    def __init__(self, chip: chips.Chip, job: Job, artifact: Artifact, tracks: Sequence[Sequence[Track]], call: Call):
        super().__init__(chip, job, artifact)
        self.launches: list[LaunchLogs] = []
        self.device, self.counts_cycles = "", False
        self._tracks = dict(zip(self.images, tracks, strict=True))
        given = zip(job.kernel.tensors, call.tensors, strict=True)
        self._changed = [item for tensor, item in given if tensor in self.written and isinstance(item, Resident)]

    @contextmanager
    def _opened(self, grid: tuple[int, int], tensors: Sequence[Resident]) -> Iterator[Board]:
        """Tensors that stay on the chip get their bytes back. A launch that fails loses them, as any does."""
        with opened(self.chip, grid, tensors, timed=True) as board:
            self.device, self.counts_cycles = board.device.name, board.device.counts_cycles
            places = board.contents(self._changed)
            before = board.device([("read", *place) for place in places])
            try:
                yield board
            finally:
                if not board.is_running:
                    board.device([("write", *place[:2], data) for place, data in zip(places, before, strict=True)])

    def _launch(self, board: Board, image: LaunchImage, arguments: bytes) -> int:
        tracks, start = self._tracks[image], -(-image.end // _ALIGNMENT) * _ALIGNMENT
        room = board.l1.gaps[0][1] - start - Logbook(tracks, [0] * len(tracks), np.uint32).nbytes
        fair = recordings.STAMPS // (len(self.images) * len(image.cores) * max(len(tracks), 1))
        records = min(room // (8 * max(len(tracks), 1)), max(fair, recordings.LEAST_RECORDS), _MOST_RECORDS)
        if records < recordings.LEAST_RECORDS:
            message = f"`{self.kernel.name}` leaves no room in L1 for time stamps"
            raise CapacityError(message, self.kernel.span, "Measure it with slightly smaller blocks.")
        book, workers = Logbook(tracks, [records] * len(tracks), np.uint32), [self.chip.worker(*c) for c in image.cores]
        blank = book.blank(start).tobytes()
        board.device([("write", worker, start, blank) for worker in workers])
        clocks = board.launch(self.kernel, image, arguments[:-8] + struct.pack("<Q", start), prints=False)
        replies = board.device([("read", worker, start, book.nbytes) for worker in workers])
        memories = [np.frombuffer(reply, np.uint32) for reply in replies]
        zero = int(memories[0][LAST]) if tracks else 0
        self.launches.append(LaunchLogs(tracks, [log for words in memories for log in book.read(words, zero)]))
        return clocks


def measure(chip: chips.Chip, job: Job, pagings: Sequence[Paging | None], call: Call) -> Recording:
    kernel = replace(job.kernel, scalars=(*job.kernel.scalars, LOGS))
    built = compile_kernel(kernel, chip, job.aliased, job.options, False, pagings, stamped=True)
    run = _StampedExecutable(chip, replace(job, kernel=kernel), Artifact(built.files, built.facts), built.tracks, call)
    run(call.addresses, scalars := [*call.scalars, 0], call.tensors)
    assert built.as_run is not None
    is_card = run.device == "umd" and not os.environ.get("TT_METAL_SIMULATOR")
    device = f"a {chip.title} card" if is_card else f"{run.device or 'a simulator'}'s {chip.title}"
    hertz = job.mesh.hardware.hertz
    recording = Recording(built.as_run, scalars, run.launches, device, "measured", "cycles", hertz)
    if is_card:
        return recording
    if run.counts_cycles:
        return replace(recording, kind="simulated", notes=["wolfpine's cost model only approximates a chip's cycles."])
    note = "This simulator's clocks are not cycles: transfers and the Tensix unit take next to no time in it."
    cure = "Set TT_SIM_COST_MODEL=1." if run.device == "wolfpine" else f"{chip.variable}=wolfpine counts cycles."
    return replace(recording, kind="simulated", unit="clocks", hertz=None, notes=[f"{note} {cure}"])
