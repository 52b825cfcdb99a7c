"""Recognising a call that is like an earlier one, and going straight to its launch.

The way from a call to a launch has many layers, and each costs a microsecond. So for a call with torch's or NumPy's
tensors, one flat function is written that does only what that call needs:

    def attempt(args, kwargs):
        if len(args) != 4 or kwargs: return MISSED
        if (now := session()).observers or now.defaults is not defaults: return MISSED
        a0, a1, a2, a3, = args
        if not ((a2 is c2 or same(a2, c2)) and alike(a0, a1) and <their storages hold them>): return MISSED
        a4 = allocate0()
        p0 = address0(a0); p1 = address1(a1); p2 = address2(a4)
        if not p0 or not p1 or low0 < p1 - p0 < high0: return general((a0, a1, a2, a3, ))
        s1 = convert1(a3)
        packed = pack(p0, p1, p2, s0, s1)
        mark_written((a1, ))
        run(packed)
        return a4
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from corelane.dataflow.frontend.guards.fingerprints import fingerprint, is_fixed
from corelane.dataflow.frontend.guards.guards import UNGUARDED, Guards
from corelane.runtime.dispatch.dynamo import opaque
from corelane.runtime.driver.session import current_session
from corelane.runtime.memory.storage import inline_guards
from corelane.runtime.memory.tensors import NUMPY
from corelane.runtime.targets.registry import Direct

MISSED = object()
_LONGEST_PAUSE = 32  # calls
_MOST_LEARNT = 6  # kinds of call. Each costs the others, and a call that is like none, half a microsecond

Attempt: TypeAlias = Callable[[tuple[Any, ...], Mapping[str, Any]], Any]


class GivenScalar(NamedTuple):
    """One of a launch's scalars that each call gives anew."""

    number: int  # among the kernel's scalars
    place: int
    convert: Callable[[Any], int | float]  # it refuses what does not fit


class FlatLaunch(NamedTuple):
    """The one launch that a call comes down to. Places count the call's values, and then the tensors it allocates."""

    run: Direct
    pack: Callable[..., bytes]
    places: Sequence[int]  # of the kernel's tensors
    addresses: Sequence[Callable[[Any], int]]  # each gives that of its tensor
    scalars: Sequence[int | float]
    overlaps: Sequence[tuple[int, int, int, int]] = ()  # two of those, and the distances between which they overlap
    allocators: Sequence[Callable[[], Any]] = ()
    result: int | None = None
    written: Sequence[int] = ()  # the places of torch's tensors that the kernel writes
    given: Sequence[GivenScalar] = ()
    admit: Callable[..., None] | None = None  # takes addresses, scalars and tensors, if the verdict depends on `given`


class RecordedCall(NamedTuple):
    """A call that has been made."""

    values: Sequence[Any]  # one for each parameter
    tensors: Sequence[int]  # the places of the values whose layouts matter
    free: Collection[int]  # and of those that may change; the rest are constants
    positional: int
    keywords: Mapping[str, int]


class Shortcut:
    """`attempt(args, kwargs)` makes a call if it is like one of the last few learnt, and else gives MISSED."""

    def __init__(self) -> None:
        self.attempt: Attempt = lambda args, kwargs: MISSED
        self._learnt: list[Attempt] = []  # the newest first
        self._pause = self._waited = 0

    def is_due(self) -> bool:
        """Whether to learn a call that missed. That is wasted on sizes that keep changing, so it grows rarer."""
        self._waited += 1
        if self._waited <= self._pause:
            return False
        self._pause, self._waited = min(2 * self._pause + 1, _LONGEST_PAUSE), 0
        return not current_session().observers

    def learn(
        self,
        call: RecordedCall,
        general: Callable[[tuple[Any, ...]], Any],
        launch: FlatLaunch | None,
        guards: Guards = UNGUARDED,
    ) -> None:
        """`general` makes such a call from its values, whatever its addresses. It lasts while the guards hold."""
        constants = [n for n in range(len(call.values)) if n not in call.tensors and n not in call.free]
        # torch's test refuses a tensor that comes twice, so it is shown only the first place of each.
        firsts = {n: next(m for m in call.tensors if call.values[m] is call.values[n]) for n in call.tensors}
        distinct = list(dict.fromkeys(firsts.values()))
        arrays = [n for n in distinct if isinstance(call.values[n], np.ndarray)]
        distinct = [n for n in distinct if n not in arrays]
        alike = _recognizer([call.values[n] for n in distinct]) if distinct else bool
        if alike is None or not is_fixed(tuple(call.values[n] for n in constants)):
            return
        given = {*range(call.positional), *call.keywords.values()}
        names = {f"c{n}": value for n, value in enumerate(call.values) if n in constants or n not in given}
        names |= {"MISSED": MISSED, "same": _same, "alike": alike, "general": general, "keywords": set(call.keywords)}
        names |= {"session": current_session, "defaults": current_session().defaults, "__name__": __name__}
        tests = [f"(a{n} is c{n} or same(a{n}, c{n}))" for n in constants if n in given]
        tests += [f"a{n} is not None" for n in call.free]  # which would leave the parameter out
        tests += [f"a{n} is a{first}" for n, first in firsts.items() if n != first]
        for n in arrays:
            names |= {"layout": NUMPY.key, f"kind{n}": type(call.values[n]), f"layout{n}": NUMPY.key(call.values[n])}
            tests.append(f"type(a{n}) is kind{n} and layout(a{n}) == layout{n}")
        if distinct:
            tests.append(f"alike({_listed('a{}', distinct)})")
            tests += inline_guards({f"a{n}": call.values[n] for n in distinct}, names) if launch else []
        names |= guards.names
        lines = [
            f"if len(args) != {call.positional} or kwargs{'.keys() != keywords' * bool(call.keywords)}: return MISSED",
            "if (now := session()).observers or now.defaults is not defaults: return MISSED",
            f"({_listed('a{}', range(call.positional))}) = args",
            *(f"a{n} = kwargs[{name!r}]" for name, n in call.keywords.items()),
            *(f"a{n} = c{n}" for n in range(len(call.values)) if n not in given),
            f"if not ({' and '.join(tests) or True}): return MISSED",
            "try:",
            f"    if not ({guards.test}): return MISSED",
            "except GONE: return MISSED",
        ]
        generally = f"return general(({_listed('a{}', range(len(call.values)))}))"
        lines += _launching(launch, len(call.values), generally, names) if launch else [generally]
        exec(_compiled("\n    ".join(["def attempt(args, kwargs):", *lines])), names)
        self._learnt = [opaque(names.pop("attempt")), *self._learnt[: _MOST_LEARNT - 1]]
        self.attempt = _first_of(self._learnt)


def _first_of(attempts: Sequence[Attempt]) -> Attempt:
    def attempt(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        for each in attempts:
            if (result := each(args, kwargs)) is not MISSED:
                return result
        return MISSED

    return attempts[0] if len(attempts) == 1 else opaque(attempt)


def _launching(launch: FlatLaunch, first_fresh: int, generally: str, names: dict[str, Any]) -> list[str]:
    names |= {"run": launch.run, "pack": launch.pack} | {f"s{n}": value for n, value in enumerate(launch.scalars)}
    names |= {f"address{n}": address for n, address in enumerate(launch.addresses)}
    if launch.written:
        names["mark_written"] = sys.modules["torch"]._C._increment_version
    names |= {f"allocate{n}": allocator for n, allocator in enumerate(launch.allocators)}
    doubts = [f"not p{n}" for n, place in enumerate(launch.places) if place < first_fresh]  # it may have been freed
    for n, (a, b, low, high) in enumerate(launch.overlaps):
        if max(launch.places[a], launch.places[b]) < first_fresh:
            names |= {f"low{n}": low, f"high{n}": high}
            doubts.append(f"low{n} < p{a} - p{b} < high{n}")
    written = [place for place in launch.written if place < first_fresh]
    addresses, scalars = _listed("p{}", range(len(launch.places))), _listed("s{}", range(len(launch.scalars)))
    clearing = [f"if {' or '.join(doubts) or False}: {generally}"]
    for number, place, convert in launch.given:
        names[f"convert{number}"] = convert
        clearing.append(f"s{number} = convert{number}(a{place})")
    if launch.admit:
        names["admit"] = launch.admit
        clearing.append(f"admit(({addresses}), ({scalars}), ({_listed('a{}', launch.places)}))")
    clearing.append(f"packed = pack({addresses}{scalars})")
    if not launch.allocators and not launch.given:  # the addresses are likely to be the last call's
        names["cleared"], kept = (None, b""), [*clearing, f"cleared = ({addresses}), packed"]
        clearing = ["global cleared", "known, packed = cleared", f"if ({addresses}) != known:"]
        clearing += [f"    {line}" for line in kept]
    return [
        *(f"a{first_fresh + n} = allocate{n}()" for n in range(len(launch.allocators))),
        *(f"p{n} = address{n}(a{place})" for n, place in enumerate(launch.places)),
        *clearing,
        *([f"mark_written(({_listed('a{}', written)}))"] if written else []),
        "run(packed)",
        "return" if launch.result is None else f"return a{launch.result}",
    ]


def _listed(pattern: str, numbers: Iterable[int]) -> str:
    return "".join(f"{pattern.format(n)}, " for n in numbers)


@lru_cache(maxsize=256)
def _compiled(source: str) -> Any:
    return compile(source, "<corelane shortcut>", "exec")


def _same(a: object, b: object) -> bool:
    return type(a) is type(b) and (a == b if type(a) is int else fingerprint(a) == fingerprint(b))


def _recognizer(tensors: Sequence[Any]) -> Callable[..., bool] | None:
    """A test that torch tensors have the classes, layouts and devices of these.

    torch.compile's guards do in one native call what takes five calls a tensor from Python.
    """
    try:
        guards = sys.modules["torch"]._C._dynamo.guards.TensorGuards
        check: Callable[..., bool] = guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    except (KeyError, AttributeError, TypeError):  # no torch, another torch, or not its tensors
        return None
    return check
