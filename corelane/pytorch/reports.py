"""Counting which operations of a compiled model ran where."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, fx
from torch._ops import HigherOrderOperator
from torch.utils.flop_counter import FlopCounterMode

from corelane.pytorch.nodes import name_of

_MOVES = ("cat", "stack", "clone", "contiguous", "reshape", "to", "getitem", "arange", "tensor")  # no arithmetic


class Report:
    """Print it for a table. `share` is the fraction of the arithmetic that ran on Corelane's kernels."""

    def __init__(self) -> None:
        self._calls, self._work = Counter[tuple[str, bool, str]](), Counter[tuple[str, bool, str]]()

    def add(self, name: str, ours: bool, work: int, reason: str = "") -> None:
        self._calls[name, ours, reason] += 1
        self._work[name, ours, reason] += work

    @property
    def share(self) -> float:
        return sum(work for (_, ours, _), work in self._work.items() if ours) / max(self._work.total(), 1)

    def __str__(self) -> str:
        lines = [f"{'operation':16}{'ran on':10}{'calls':>8}{'operations':>20}"]
        for (name, ours, reason), work in self._work.most_common():
            row = f"{name:16}{'Corelane' if ours else 'torch':10}{self._calls[name, ours, reason]:>8,}{work:>20,}"
            lines.append(f"{row}  {reason}".rstrip())
        return "\n".join([*lines, f"{self.share:.2%} of the arithmetic ran on Corelane's kernels"])


OPEN: list[Report] = []


@contextmanager
def report() -> Iterator[Report]:
    """Count the operations of the compiled graphs that run meanwhile. Counting makes them slower."""
    OPEN.append(opened := Report())
    try:
        yield opened
    finally:
        OPEN.remove(opened)


class Counting(fx.Interpreter):
    """Runs a graph and counts what is left to torch: by torch's own formula, or else one operation an element."""

    def __init__(self, module: fx.GraphModule, ours: set[fx.Node]) -> None:
        super().__init__(module)
        self._ours = ours

    def run_node(self, node: fx.Node) -> Any:
        # torch's counter would run both branches of a `cond`, and give the first one's result.
        if node in self._ours or not node.op.startswith("call") or isinstance(node.target, HigherOrderOperator):
            return super().run_node(node)
        inputs = [x for x in map(self.env.get, node.all_input_nodes) if isinstance(x, Tensor)]
        with FlopCounterMode(display=False) as counter:
            result = super().run_node(node)
        name = name_of(node) or str(getattr(node.target, "__name__", node.target))
        if isinstance(result, Tensor):
            viewed = any(result is x or result._base is (x if x._base is None else x._base) for x in inputs)
            if name.endswith("_") or not viewed:
                work = counter.get_total_flops() or max(x.numel() for x in (result, *inputs)) * (name not in _MOVES)
                for each in OPEN:
                    each.add(name, False, work)
        return result
