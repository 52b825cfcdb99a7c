"""Timing a call, on the CPU's clock or the GPU's."""

from __future__ import annotations

import itertools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.engine.builder import caller_span

_SUMMARIES: dict[str, Callable[[Sequence[float]], float]] = {
    "mean": statistics.fmean,
    "median": statistics.median,
    "min": min,
    "max": max,
}


def _milliseconds(function: Callable[[], object], count: int) -> list[float]:
    """The time of each of some calls: by the GPU's clock if torch is using one."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        marks[0].record()
        for mark in marks[1:]:
            function()
            mark.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]
    times = []
    for _ in range(count):
        start = time.perf_counter()
        function()
        times.append((time.perf_counter() - start) * 1e3)
    return times


def do_bench(
    fn: Callable[[], object],
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
    **hints: object,
) -> Any:
    """Milliseconds a call. It warms up for about `warmup` ms and measures for about `rep`. Caches are not flushed.

    The signature is TileLang's, whose other keywords choose among GPU timers and are ignored.
    """
    if return_mode not in _SUMMARIES:
        raise ArgumentError(f"return_mode is one of {', '.join(_SUMMARIES)}, not {return_mode!r}", caller_span())
    fn()  # compiles
    estimate = max(_milliseconds(fn, 1)[0], 1e-3)
    _milliseconds(fn, _n_warmup or int(warmup / estimate))
    times = _milliseconds(fn, _n_repeat or max(int(rep / estimate), 1))
    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    found = np.quantile(times, quantiles).tolist()
    return found[0] if len(found) == 1 else found
