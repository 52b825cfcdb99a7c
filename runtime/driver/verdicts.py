"""Stands the checker before a kernel's launches, and remembers its verdicts in memory and on disk."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.checker.verdict import Verdict
from corelane.dataflow.errors import ArgumentError, Error, warn
from corelane.dataflow.ir import walk
from corelane.runtime import cache
from corelane.runtime.cache import Artifact
from corelane.runtime.driver.session import current_session
from corelane.runtime.memory.packed import arrays_of
from corelane.runtime.memory.tensors import layout_of

if TYPE_CHECKING:  # a launch whose verdict is cached never pays for importing the checker
    from corelane.dataflow.checker.proof import Progress
    from corelane.dataflow.checker.tensors import Aliases
    from corelane.dataflow.stepping.events import Trace

BUDGET = 30_000
"""The events that the default check may take. Other work, such as a wide multicast, is counted in events too."""

_FORMAT = "verdict 1"
_REMEMBERED = 4096  # verdicts of one kernel, in memory
_ALWAYS_STORED = 16  # of one kernel's verdicts; after these, only the dear ones go to disk


@dataclass(slots=True)
class Arguments:
    """What a kernel is launched on."""

    addresses: Sequence[int]
    scalars: Sequence[int | float]
    tensors: Sequence[Any]
    aliased: frozenset[str]  # the tensors that share memory with another one, either being written


@dataclass(frozen=True)
class Policy:
    """How much a guard may spend, and whether it speaks of what it could not prove."""

    budget: int = BUDGET  # events for one verdict
    verdicts: float = math.inf  # after so many, launches are admitted unchecked
    quiet: bool = False


DEFAULT = Policy()
QUICK = Policy(budget=3000, verdicts=2, quiet=True)
"""For programs whose synchronisation the compiler wrote: it can find blocks that race, but holds up no new size."""


class LaunchChecker:
    """The verdicts of one compiled kernel. They differ with its sizes, control scalars and aliasing."""

    def __init__(
        self, kernel: ir.Kernel, text: Callable[[], str], mode: object = True, policy: Policy = DEFAULT
    ) -> None:
        """`text` gives the printed kernel. The mode "run" also checks each run of a kernel that is not proved."""
        if mode not in (True, "run"):
            raise ArgumentError(f'`check` is True, False or "run", not {mode!r}')
        self.kernel, self._text, self._checks_runs = kernel, text, mode == "run"
        self._policy, self._verdicts_left = policy, policy.verdicts
        self._verdicts: dict[object, Verdict] = {}
        self._controls: dict[frozenset[str], Sequence[int]] = {}
        self._pickers: dict[frozenset[str], Callable[[Sequence[int | float]], object]] = {}

    def admit(self, launch: Arguments) -> None:
        """Raise the kernel's fault, if it has one with these arguments."""
        if not self._verdicts_left:
            return
        key = self.key(launch)
        if (verdict := self._verdicts.get(key)) is None:
            verdict = self._cached(key, launch)
            if verdict.error is not None:
                raise verdict.error
            if len(self._verdicts) >= _REMEMBERED:
                self._verdicts.clear()
            self._verdicts[key] = verdict
            self._verdicts_left -= 1
            self._report(verdict)
        if self._checks_runs and verdict.status != "proved":
            verdict = self.check_run(launch)
            if verdict.error is not None:
                raise verdict.error
            self._report(verdict, of_run=True)

    def key(self, launch: Arguments) -> object:
        """Equal for launches that must get the same verdict."""
        scalars, aliased = launch.scalars, launch.aliased
        if (pick := self._pickers.get(aliased)) is None:
            pick = self._pickers[aliased] = _picker(self.kernel, self._control_scalars(aliased))
        if aliased:
            return pick(scalars), *sorted(aliases_of(self.kernel, launch).items())
        return pick(scalars)

    def is_steered_by(self, scalars: Iterable[int]) -> bool:
        """Whether a launch on tensors that share no memory could get another verdict when these scalars change."""
        return bool(self._verdicts_left) and not set(scalars).isdisjoint(self._control_scalars(frozenset()))

    def _control_scalars(self, aliased: frozenset[str]) -> Sequence[int]:
        if self.kernel.scalars and aliased not in self._controls:
            name = cache.key("control scalars", self._text(), repr(sorted(aliased)))
            if (entry := cache.fetch(name)) is None:
                cache.store(name, entry := Artifact({}, {"chosen": _control_scalars(self.kernel, aliased)}))
            self._controls[aliased] = entry.facts["chosen"]
        return self._controls.get(aliased, ())

    def _cached(self, key: object, launch: Arguments) -> Verdict:
        statements = (s for launch in self.kernel.launches for s in walk.launch_statements(launch))
        lines = repr([s.span for s in statements])  # reasons and warnings quote them
        budget = self._policy.budget
        name = cache.key(_FORMAT, str(budget), self._text(), lines, repr(key))
        if (entry := cache.fetch(name)) is not None:
            fields: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in entry.facts.items()}
            return Verdict(**fields)
        verdict = self._check(launch, budget, None)
        if verdict.error is None and (len(self._verdicts) < _ALWAYS_STORED or verdict.events > BUDGET // 10):
            cache.store(name, Artifact({}, asdict(verdict)))
        return verdict

    def _check(self, launch: Arguments, budget: int | None, progress: Progress | None) -> Verdict:
        from corelane.dataflow.checker.proof import check
        from corelane.dataflow.stepping import named_scalars

        scalars, aliases = named_scalars(self.kernel, launch.scalars), aliases_of(self.kernel, launch)
        only_faults = self._policy.quiet and budget is not None and not self._checks_runs
        return check(self.kernel, scalars, aliases, budget, progress, symbolic=not only_faults)

    def check_fully(self, launch: Arguments, progress: Progress | None = None) -> Verdict:
        """The verdict with no budget."""
        return self._check(launch, None, progress)

    def check_run(self, launch: Arguments) -> Verdict:
        """The verdict for these very contents of the tensors, from interpreting the kernel on copies of them."""
        return checked_run(self.kernel, launch)[0]

    def _report(self, verdict: Verdict, of_run: bool = False) -> None:
        if self._policy.quiet and verdict.status == "not proved":
            return
        messages = {_topic(message): message for message in verdict.warnings}
        if verdict.status == "not proved" and (of_run or not self._checks_runs):
            cure = "`corelane check` has no budget." if verdict.over_budget else 'check="run" checks each run.'
            text = f"`{verdict.kernel}` is not proved free of deadlocks and races: {verdict.reason}."
            messages["not proved"] = text if of_run else f"{text} {cure}"
        span, warned = self.kernel.span, current_session().warned
        for topic, message in messages.items():
            if (span, topic) not in warned:
                warn(message, span)
                warned.add((span, topic))


def _topic(warning: str) -> str:
    """Its place and its words. The same warning with other numbers is not worth repeating."""
    place, _, words = warning.partition(": ")
    return place + re.sub(r"[\d,]", "", words)


def checked_run(kernel: ir.Kernel, launch: Arguments, limit: int | None = None) -> tuple[Verdict, Trace | None]:
    """The verdict on a run on copies of the tensors, and its events unless the run itself failed."""
    from corelane.dataflow.checker.independence import suspects
    from corelane.dataflow.checker.proof import check_run
    from corelane.dataflow.stepping import named_scalars
    from corelane.runtime.targets.interpreter import record

    values, aliases = named_scalars(kernel, launch.scalars), aliases_of(kernel, launch)
    shared = [tensor for tensor in kernel.tensors if tensor.name in aliases]
    programs = (program for launch in kernel.launches for program in launch.programs)
    followed = {loop for program in programs for loop in suspects(program, shared)}
    try:
        arrays = copies(kernel, launch.tensors, aliases)
        trace = record(kernel, arrays, values, silent=True, followed=followed, limit=limit)
    except Error as error:
        return Verdict(kernel.name, "faulty", error=error.with_traceback(None)), None
    return check_run(trace, values, aliases), trace


def _control_scalars(kernel: ir.Kernel, aliased: frozenset[str]) -> list[int]:
    """The scalars that matter: those that steer, or that place an access to memory that is written."""
    from corelane.dataflow.checker.independence import steering_scalars
    from corelane.dataflow.stepping import translated

    shared = tuple(tensor for tensor in kernel.tensors if tensor.name in aliased)
    names = {var.name for tensor in shared for var in walk.find((tensor.shape, tensor.strides), ir.Var)}
    for launch in kernel.launches:
        tensors = frozenset(t for t in walk.written_tensors(launch) if not t.overlapping).union(shared)
        for program in launch.programs:
            names |= translated(program, kernel.scalars, False, tensors).inputs
            names |= steering_scalars(program, kernel.scalars, shared)
    return [n for n, var in enumerate(kernel.scalars) if var.name in names]


def _picker(kernel: ir.Kernel, chosen: Sequence[int]) -> Callable[[Sequence[int | float]], object]:
    if any(kernel.scalars[n].dtype.is_float for n in chosen):
        return lambda scalars: tuple(repr(scalars[n]) for n in chosen)  # NaN is not itself, and -0.0 equals 0.0
    return itemgetter(*chosen) if chosen else lambda scalars: ()


def aliases_of(kernel: ir.Kernel, launch: Arguments) -> dict[str, tuple[int, int]]:
    """For each aliased tensor, the stretch of memory that it lies in, and its offset from that stretch's start."""
    found = []
    for declared, address, tensor in zip(kernel.tensors, launch.addresses, launch.tensors, strict=True):
        if declared.name in launch.aliased:
            first, last = layout_of(tensor).reach
            found.append((address + first, address + last, address, declared.name))
    aliases, stretch, start, end = {}, -1, 0, 0
    for first, last, address, name in sorted(found):
        if stretch < 0 or first >= end:
            stretch, start = stretch + 1, first
        end = max(end, last)
        aliases[name] = stretch, address - start
    return aliases


def copies(kernel: ir.Kernel, tensors: Sequence[Any], aliases: Aliases) -> list[Any]:
    """Arrays that the kernel may write without harm, which share memory as the tensors do."""
    written, sizes = walk.written_tensors(*kernel.launches), dict[int, int]()
    for declared, tensor in zip(kernel.tensors, tensors, strict=True):
        if declared.name in aliases:
            stretch, offset = aliases[declared.name]
            sizes[stretch] = max(sizes.get(stretch, 0), offset + layout_of(tensor).reach[1])
    memories = {stretch: np.empty(size, np.uint8) for stretch, size in sizes.items()}
    arrays, given = [], arrays_of([tensor.cpu() if hasattr(tensor, "cpu") else tensor for tensor in tensors])
    for declared, tensor, array in zip(kernel.tensors, tensors, given, strict=True):
        if declared.dtype.is_packed:
            arrays.append(array)
        elif declared.name in aliases:
            stretch, offset = aliases[declared.name]
            strides = [stride * array.itemsize for stride in layout_of(tensor).strides]
            arrays.append(np.ndarray(array.shape, array.dtype, memories[stretch], offset, strides))
            arrays[-1][...] = array
        else:
            arrays.append(array.copy() if declared in written else array)
    return arrays
