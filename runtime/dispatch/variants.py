"""Memoising a function's specialisations: what makes two calls alike, and when what was compiled goes stale."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from corelane.dataflow.errors import NOWHERE, Span, warn
from corelane.dataflow.frontend.guards.fingerprints import PLAIN, Seen, fingerprint
from corelane.dataflow.frontend.guards.guards import Guards
from corelane.dataflow.ir.dtypes import DType, Format
from corelane.runtime.driver.session import current_session
from corelane.runtime.memory.tensors import LIBRARIES, adopt, library_of

T = TypeVar("T")
MOST_COMPILED, MOST_CALLS = 256, 4096  # of one function, before the oldest are dropped
_MOST_STALE = 3  # traces that are kept for one call, in case its globals change back
_SELF_CHANGES, _CHANGES, _NEW_CALLS = 3, 16, 64  # traces in a row, for each cause, before the user is told
SIMPLE = frozenset([bool, DType, Format])  # types whose values are their own keys, beside that type
_CONSTANTS = frozenset([float, tuple, list, dict])  # common, and surely no tensors


def call_key(values: list[Any], free: Iterable[bool], simple: frozenset[type], spelling: object, seen: Seen) -> Any:
    """Equal for calls with the same constants, layouts and defaults. DLPack tensors are adopted, in place.

    Of the values that are `free`, it only counts whether they are None. `spelling` tells how they were passed.
    """
    key: list[object] = []
    for value, is_free in zip(values, free):  # noqa: B905
        if is_free:
            key.append(None if value is None else ...)
        elif library := LIBRARIES.get(kind := type(value)):
            key.append(library.key(value))
        elif kind in PLAIN:
            key.append(value)
        elif kind in simple:
            key.append((kind, value))
        elif kind not in _CONSTANTS and (library := library_of(value := adopt(value))):
            values[len(key)] = value
            key.append(library.key(value))
        else:
            key.append(fingerprint(value, seen))
    key += spelling, current_session().defaults.key
    return tuple(key)


def constants_key(values: Iterable[object], spelling: object, seen: Seen) -> object:
    """Like `call_key`, for values that are all compiled in, tensors too."""
    key = [spelling, current_session().defaults.key]
    for value in values:
        key.append(value if type(value) is int else fingerprint(value, seen))
    return tuple(key)


def remember(table: dict[Any, Any], key: object, value: object, limit: int = MOST_CALLS) -> bool:
    """Add an entry, and say whether the table was full, so that its oldest were dropped."""
    if is_full := len(table) >= limit:
        for old in list(table)[: limit // 4]:
            table.pop(old, None)
    table[key] = value
    return is_full


class Variant(NamedTuple):
    """What a trace was compiled to, and the guards under which it stands for another."""

    compiled: Any
    guards: Guards


class Variants:
    """A function's caches. A call finds a route, or else a trace, or else is traced and finds its code by its IR."""

    def __init__(self, name: str = "", span: Span = NOWHERE, functions: Sequence[object] = ()) -> None:
        """`functions` are all that a trace runs or reads, besides the arguments."""
        self._name, self._span, self._functions = name, span, functions
        self.calls: dict[object, tuple[Any, Guards]] = {}
        self._traces: dict[object, list[Variant]] = {}
        self.compiled: dict[object, Any] = {}
        self.streak = 0  # traces since one was last reused
        self._doubts = 0
        self._has_warned = False

    def find(
        self,
        constants: Mapping[str, object],
        rest: Iterable[object],
        trace: Callable[[], Any],
        fits: Callable[[Any], bool] | None = None,
        is_general: Callable[[Any], bool] | None = None,
    ) -> Variant:
        """The variant for these arguments. `rest` is what else keys it, and `fits` tells apart those of one key.

        A new trace serves other calls of its key unless it fails `is_general`.
        """
        seen = Seen()
        key = constants_key(constants.values(), (*constants, *rest), seen)
        stale: list[Variant] = []
        for variant in self._traces.get(key, ()):
            if fits is None or fits(variant.compiled):
                if variant.guards.hold(seen):
                    self.streak = 0
                    return variant
                stale.append(variant)
        guards = Guards(self._functions, constants, seen, self._span)
        variant = Variant(trace(), guards)
        guards.traced()
        self.streak += 1
        self._explain(guards, guards.hold(seen), stale)
        if not guards.doubt and (is_general is None or is_general(variant.compiled)):
            others = [each for each in self._traces.get(key, ()) if each not in stale[_MOST_STALE:]]
            if remember(self._traces, key, [variant, *others[: MOST_COMPILED - 1]], MOST_COMPILED):
                self.calls.clear()  # or they would keep alive what was dropped
        return variant

    def compile(self, text: str, make: Callable[[], T]) -> T:
        """What was made from the same IR before, with its code and its verdicts, or else a new one."""
        key = text, current_session().defaults.key
        compiled: T = self.compiled.get(key) or make()
        if key not in self.compiled and remember(self.compiled, key, compiled, MOST_COMPILED):
            kept = set(map(id, self.compiled.values()))
            traces = {key: [v for v in each if id(v.compiled) in kept] for key, each in list(self._traces.items())}
            self.calls, self._traces = {}, traces
        return compiled

    def add_call(self, key: object, outcome: object, guards: Guards) -> None:
        if not guards.doubt:
            remember(self.calls, key, (outcome, guards))

    def launched_anew(self, names: Sequence[str], key: Sequence[object]) -> None:
        """A call that no earlier one is like has been traced for a launch."""
        if self.streak >= _NEW_CALLS and (last := next(reversed(self.calls.copy()), None)):
            assert isinstance(last, tuple)
            if name := next((name for name, a, b in zip(names, key, last, strict=False) if a != b), None):
                hint = "Pass a number that varies as a run-time scalar, and give a size that varies a name."
                self._warn(f"its argument `{name}` is new each time. {hint}", self._span)

    def _explain(self, guards: Guards, still_hold: bool, stale: Sequence[Variant]) -> None:
        if site := guards.doubt:
            self._doubts += 1
            if self._doubts > 1:
                reason = f"`{site.name}` is not known to stay the same. Read it outside the kernel, and pass the value."
                self._warn(reason, site.span)
        elif stale and self.streak >= (_CHANGES if still_hold else _SELF_CHANGES) and not self._has_warned:
            if site := stale[0].guards.changed():
                reason = "keeps changing. Pass it as a run-time scalar." if still_hold else "is changed by the trace."
                self._warn(f"`{site.name}` {reason}", site.span)

    def _warn(self, reason: str, span: Span) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"`{self._name}` is traced on every call, which is slow: {reason}", span)
