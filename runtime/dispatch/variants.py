"""Memoising a function's specialisations: what makes two calls alike, and when what was compiled goes stale."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from corelane.dataflow.frontend.engine.dependencies import Snapshot, fingerprint
from corelane.dataflow.ir.dtypes import DType
from corelane.runtime.driver.session import current_session
from corelane.runtime.memory.tensors import LIBRARIES, adopt, library_of

MOST_COMPILED, MOST_CALLS = 256, 4096  # of one function, before the oldest are dropped
PLAIN = frozenset([int, str, type(None)])  # types whose values are their own keys
_CONSTANTS = frozenset([bool, float, tuple, DType])  # common, and surely no tensors


def call_key(values: list[Any], free: Iterable[bool], plain: frozenset[type], spelling: object) -> object:
    """Equal for calls with the same constants, layouts and defaults. DLPack tensors are adopted, in place.

    Of the values that are `free`, it only counts whether they are None. `spelling` tells how they were passed.
    """
    key: list[object] = []
    for value, is_free in zip(values, free):  # noqa: B905
        if is_free:
            key.append(None if value is None else ...)
        elif library := LIBRARIES.get(kind := type(value)):
            key.append(library.key(value))
        elif kind in plain:
            key.append(value)
        elif kind not in _CONSTANTS and (library := library_of(value := adopt(value))):
            values[len(key)] = value
            key.append(library.key(value))
        else:
            key.append(fingerprint(value))
    key += spelling, current_session().defaults.key
    return tuple(key)


def constants_key(args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
    """Like `call_key`, for a call whose arguments are all compiled in, tensors too."""
    named = fingerprint(kwargs) if kwargs else None
    return *[arg if type(arg) is int else fingerprint(arg) for arg in args], named, current_session().defaults.key


def remember(table: dict[Any, Any], key: object, value: object, limit: int = MOST_CALLS) -> bool:
    """Add an entry, and say whether the table was full, so that its oldest were dropped."""
    if is_full := len(table) >= limit:
        for old in list(table)[: limit // 4]:
            table.pop(old, None)
    table[key] = value
    return is_full


class Variants:
    """What some functions were compiled to, and the calls that lead there. Both last while all that they reach does."""

    def __init__(self, *functions: object) -> None:
        self._functions = functions
        self.snapshot: Snapshot | None = None
        self.compiled: dict[object, Any] = {}
        self.calls: dict[object, Any] = {}

    def refresh(self) -> None:
        if self.snapshot is not None and not self.snapshot.is_current():
            self.compiled, self.calls, self.snapshot = {}, {}, None

    def find(self, key: object) -> Any:
        return self.compiled.get((key, current_session().defaults.key))

    def traced(self) -> None:
        """Note what the functions could reach. It is read after a trace, which tells tables of constants from data."""
        self.snapshot = self.snapshot or Snapshot(*self._functions)

    def add(self, key: object, compiled: object) -> None:
        self.traced()
        if remember(self.compiled, (key, current_session().defaults.key), compiled, MOST_COMPILED):
            self.calls.clear()  # or they would keep alive what was dropped

    def add_call(self, key: object, outcome: object) -> None:
        remember(self.calls, key, outcome)

    def trimmed(self, alternatives: list[Any]) -> list[Any]:
        """Those that share a key, newest first, with room for one more."""
        if len(alternatives) < MOST_COMPILED:
            return alternatives
        self.calls.clear()
        return alternatives[: MOST_COMPILED * 3 // 4]
