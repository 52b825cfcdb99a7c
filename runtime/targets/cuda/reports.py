"""Turning what a GPU kernel left behind into words: its failure and its prints, and warning of its slow paths."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from corelane.codegen.cuda.effects import record_sizes
from corelane.codegen.cuda.frame import LOG_BYTES, sites
from corelane.dataflow import ir
from corelane.dataflow.errors import DeadlockError, Error, Span, warn
from corelane.runtime.targets.printing import format_value

NOTICEABLE_BYTES = 2 << 20  # of a call's tensors; less takes microseconds by any path
_PACKAGE = Path(__file__).parents[3]
_warned: set[tuple[Span, str]] = set()


def warn_of_slow_paths(kernel: ir.Kernel, paths: Sequence[tuple[int | None, str]]) -> None:
    """Once for each line and cause, and not of our own operations, which their caller cannot change."""
    for site, text in () if Path(kernel.span.file).is_relative_to(_PACKAGE) else paths:
        span = kernel.span if site is None else sites(kernel)[site][2].span
        if (topic := (span, re.sub(r"\d+", "", text))) not in _warned:
            _warned.add(topic)
            warn(f"`{kernel.name}` is slow on this GPU: {text}", span)


def failure(kernel: ir.Kernel, timeout: float, site: int, core: int, values: Sequence[int]) -> Error:
    from corelane.dataflow.stepping.events import Thread
    from corelane.dataflow.stepping.wording import failed, place

    launch, program, statement = sites(kernel)[site]
    thread = Thread.of(launch, divmod(core, launch.grid[1]), program)
    match statement:
        case ir.Check():
            return failed(statement, thread, *values)
        case ir.Reserve():
            what = f"a free slot of `{statement.slot.ring.name}`"
        case ir.Wait():
            what = f"a block of `{statement.slot.ring.name}`"
        case ir.SemaphoreWait():
            what = f"`{statement.semaphore.name}`"
        case _:
            what = "the other end of a pipe"
    return DeadlockError(
        f"deadlock: {place(thread)} gave up after waiting {timeout:g} s for {what}",
        statement.span,
        "The host target names every program that is stuck. If the kernel is only slow, raise its `timeout`.",
    )


def show_log(kernel: ir.Kernel, log: bytes, wanted: int) -> None:
    """Core by core. `wanted` is how many bytes the kernel tried to write."""
    statements, at, records = sites(kernel), 0, []
    while at + 16 <= len(log):
        site, core = np.frombuffer(log, np.int64, 2, at)
        statement, texts = statements[site][2], []
        assert isinstance(statement, ir.Print)
        sizes = record_sizes(statement)
        at += 16
        if at + sum(sizes) > len(log):
            break
        for part, size in zip(statement.parts, sizes, strict=True):
            if isinstance(part, str):
                texts.append(part)
                continue
            shape = part.shape if isinstance(part, ir.Region) else ()
            texts.append(format_value(np.frombuffer(log, part.dtype.numpy, math.prod(shape), at).reshape(shape)))
            at += size
        records.append((core, "".join(texts)))
    sys.stdout.write("".join(text for _, text in sorted(records, key=lambda record: record[0])))
    if wanted > LOG_BYTES:
        print(f"[more prints did not fit the launch's log of {LOG_BYTES >> 20} MiB]")
