"""Ownership of Python's objects: each belongs to the branch or loop body that made it, and only that may change it.

Python's objects change while a kernel is compiled: once, whether the code runs never or many times. That is Python's
meaning only if the change runs exactly as often as the object is made. An iterator may also move into a branch, and is
of no use after it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import CellType, FunctionType
from typing import Any, NamedTuple

from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine.builder import NeedsConstant
from corelane.dataflow.frontend.engine.frames import Call, Scope
from corelane.dataflow.frontend.engine.reachability import (
    MEMO,
    Snapshot,
    is_constant,
    is_unrepeatable,
    random_generators,
    reachable,
)

_ONCE = "Python objects change once, while the kernel is compiled. Keep state in blocks or scalars."
_DRAWS = "this draws once, while the kernel is compiled, and would give every iteration the same number"
_AGAIN = "Make it where it is used, or make a tuple of its items."


class _Owner(NamedTuple):
    value: object  # kept alive, so that its id stays its own
    scope: Scope | None  # None: it was made outside the program
    call: Call | None = None  # the innermost that was open then
    lent: bool = False  # it is an iterator that ends with that call


class Ownership:
    def __init__(self, calls: Sequence[Call], taken: dict[int, object]) -> None:
        self.scope = self._top = Scope()
        self._calls = calls
        self._owners: dict[int, _Owner] = {}
        self._taken = taken
        self._copies: dict[int, dict[int, list[Any]]] = {}  # of lists
        self._are_copies: set[int] = set()
        self._stale: set[int] = set()

    @property
    def is_unconditional(self) -> bool:
        return self.scope is self._top and not any(call.returned for call in self._calls)

    @contextmanager
    def conditional(self, repeats: bool = False) -> Iterator[None]:
        """Compile a run-time branch, or the body of a run-time loop."""
        outer = self.scope
        self.scope = Scope(outer, repeats)
        try:
            yield
        finally:
            self.scope = outer

    def made(self, value: Any) -> Any:
        self._owners.setdefault(id(value), _Owner(value, self.scope, self._calls[-1] if self._calls else None))
        return value

    def seen(self, value: Any) -> Any:
        """Note that a value which plain Python is getting was not made by it."""
        for each in reachable([value]):
            self._owners.setdefault(id(each), _Owner(each, None))
        return value

    def was_made(self, value: object) -> bool:
        return id(value) in self._owners and self._owners[id(value)].scope is not None

    def _returned_since(self, value: object) -> Call | None:
        """The open call, if any, whose early `return` would leave the object to be seen without this change."""
        inside = self._owners[id(value)].call
        for call in reversed(self._calls):
            if call.returned:
                if not (inside and inside.number >= call.number):
                    return call
                if any(value is seen for seen in reachable([call.arguments, *(kept for _, kept in call.results)])):
                    return call
        return None

    def _owns(self, value: object) -> bool:
        return self.was_made(value) and self._owners[id(value)].scope is self.scope and not self._returned_since(value)

    def changing(self, value: object) -> None:
        """The program's own text is about to change an object."""
        if not self._owns(value):
            raise NeedsConstant(_refusal(value), hint=_ONCE)
        self._outdate_copies(value)

    def advancing(self, iterator: object) -> None:
        """An iterator is about to give items. It moves to this scope, which must run once at most."""
        owner = self._owners.get(id(iterator))
        if owner is None or owner.scope is None:
            if id(iterator) in self._taken:
                raise CompileError("this iterator was used up by another program, or by an earlier trace", hint=_AGAIN)
            owner = _Owner(iterator, self._top)
            self._taken[id(iterator)] = iterator
        scope: Scope | None = self.scope
        while scope and scope is not owner.scope and not scope.repeats:
            scope = scope.outer
        if scope is not owner.scope or (owner.lent and owner.call not in self._calls):
            message = "what is left of this iterator depends on the run, since a branch or loop takes items from it"
            raise NeedsConstant(message, hint=_AGAIN)
        self._owners[id(iterator)] = owner = owner._replace(scope=self.scope)
        if call := self._returned_since(iterator):
            self._owners[id(iterator)] = owner._replace(call=call, lent=True)

    def spend(self, iterator: object) -> None:
        """A run-time loop takes some of an iterator's items."""
        with self.conditional():
            self.advancing(iterator)

    @contextmanager
    def watching(self, roots: Sequence[object], attribute: str = "") -> Iterator[list[Any]]:
        """Run plain Python on some objects, and hold what it changes to the rules. Its result goes into the list."""
        strict = not self.is_unconditional
        if strict and roots and callable(roots[0]) and is_unrepeatable(roots[0], roots[1:]):
            raise NeedsConstant(_DRAWS, hint="Pass random numbers in a tensor.")
        before = reachable(roots, attribute)
        before += random_generators([*roots, *before]) if strict else ()
        self.check_fresh(before)
        for value in before:
            if isinstance(value, Iterator) and (strict or self.was_made(value) or any(value is x for x in roots)):
                self.advancing(value)
            self._owners.setdefault(id(value), _Owner(value, None))
        watched = (value for value in before if not isinstance(value, Iterator))
        snapshots = [Snapshot(value) for value in watched if strict or id(value) in self._copies]
        for snapshot in snapshots:
            if snapshot.is_blind and not self._owns(snapshot.value):
                raise NeedsConstant(_refusal(snapshot.value, "may change"), hint=_ONCE)
        results: list[Any] = []
        try:
            yield results
        finally:  # a failure may lead to a second trace, which must find things as they were
            self._check(snapshots)
        if any(isinstance(value, MEMO) for value in before):  # a cache may have kept the result
            self.seen(results)
        elif before or not all(map(is_constant, results)):
            for value in reachable([*roots, *results], attribute):
                self.made(value)

    def _check(self, snapshots: Sequence[Snapshot]) -> None:
        changed = [snapshot for snapshot in snapshots if snapshot.has_changed()]
        if refused := [snapshot for snapshot in changed if not self._may_change(snapshot.value)]:
            value = refused[0].value  # of an object's attributes, name the object
            value = next((each.value for each in snapshots if getattr(each.value, "__dict__", None) is value), value)
            raise (NeedsConstant if Snapshot.restore(refused) else CompileError)(_refusal(value), hint=_ONCE)
        for snapshot in changed:
            self._outdate_copies(snapshot.value)

    def _may_change(self, value: object) -> bool:
        return self._owns(value) or (self.is_unconditional and id(value) not in self._are_copies)

    # A name that may hold one list or another holds a copy, which is right until the original changes.

    def copied(self, original: list[Any], copy: list[Any]) -> None:
        self.check_fresh(original)
        self._copies.setdefault(id(original), {})[id(copy)] = copy
        self._copies.setdefault(id(copy), {})
        self._are_copies.add(id(copy))
        for each in (original, copy):
            self._owners.setdefault(id(each), _Owner(each, None))

    def may_be_one(self, a: object, b: object) -> bool:
        return id(a) in self._copies and id(b) in self._copies and not self._are_copies.isdisjoint(map(id, (a, b)))

    def _outdate_copies(self, original: object) -> None:
        pending = [id(original)]
        while pending:
            fresh = self._copies.get(pending.pop(), {}).keys() - self._stale
            self._stale |= fresh
            pending += fresh

    def check_fresh(self, value: object) -> None:
        if self._stale and not self._stale.isdisjoint(map(id, reachable([value]))):
            message = "this is one list or another, depending on the run, and one of those has changed since"
            raise NeedsConstant(message, hint="Such a name holds a copy. Choose after the change, or use tuples.")


def _refusal(value: object, verb: str = "changes") -> str:
    kind = type(value)
    if isinstance(value, FunctionType):  # its global variables
        return f"`{value.__name__}` changes a Python object inside a branch or loop"
    if "random" in kind.__module__ or kind.__name__ == "Generator":
        return _DRAWS
    name = "variable" if kind is CellType else kind.__name__
    noun = "constant array" if hasattr(kind, "tolist") else f"Python {name}"
    return f"this {verb} a {noun} that was made outside this branch, loop or program"
