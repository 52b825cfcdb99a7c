"""Guards: one flat test, written for each trace, that all the variables which it could read are as they were.

h0['helper'] is v0 and h1.__code__ is v1 and (h2['SCALE'] is v2 or fingerprint(h2['SCALE']) == f2)
    and fingerprint((h3['CONFIG'], h4.cell_contents), dict(seen)) == contents
"""

from __future__ import annotations

import gc
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import filterfalse, islice
from types import CodeType
from typing import Any

from corelane.dataflow.errors import NOWHERE, Span
from corelane.dataflow.frontend.guards.fingerprints import Seen, fingerprint, is_fixed
from corelane.dataflow.frontend.guards.reach import NAMES, Mention, Reach

_MOST_RESULTS = 256  # that can change, in one cache. Comparing more would cost more than a trace
GONE = (KeyError, ValueError, AttributeError, TypeError)  # from reading a variable that has been deleted


class Guards:
    """Made before a trace, so that they fail if the trace itself changes what it reads.

    `hold(seen)` takes the objects that were met in keying a call, since the code may ask whether an argument `is` a
    global. If there is a `doubt`, something cannot be guarded, and they never hold.
    """

    hold: Callable[..., bool]

    def __init__(self, functions: Sequence[object], arguments: Mapping[str, object], seen: Seen, span: Span) -> None:
        reach = Reach(functions, arguments, span)
        self._memories = [] if reach.doubt else [_Memory(*memo) for memo in reach.memos]
        self.doubt = reach.doubt or self._too_many_results()
        self.names: dict[str, Any] = {"fingerprint": fingerprint, "GONE": GONE, "seen": ()}
        self.test = "False"  # an expression over `names`, which may raise one of GONE
        self._tests: list[tuple[str, Mention]] = []
        self._draws = reach.may_draw and (reach.may_draw, _torch_generator())
        if self.doubt:
            self.hold = lambda seen=(): False
            return
        names, tests, mutable = self.names, list[str](), {}
        for n, (holder, pattern, value, site) in enumerate(reach.variables.values()):
            names[f"h{n}"], read = holder, pattern.replace("{}", f"h{n}")
            if (id(value), "{}.__code__") in reach.variables:  # a function whose parts have guards of their own
                names[f"v{n}"], test = value, f"{read} is v{n}"
            elif pattern == NAMES:
                names[f"v{n}"], test = value, f"{read} == v{n}"
            elif is_fixed(value):
                names[f"v{n}"], names[f"f{n}"] = value, fingerprint(value)
                test = f"({read} is v{n} or fingerprint({read}) == f{n})"
            else:  # all these are tested together, which also sees what they share
                mutable[read], test = value, f"hash(fingerprint({read})) == {hash(fingerprint(value))}"
            self._tests.append((test, site))
            tests += [] if read in mutable else [test]
        for n, memory in enumerate(self._memories):
            names[f"m{n}"] = memory.is_kept
            tests.append(f"m{n}()")
        if mutable:
            names["contents"] = fingerprint(tuple(mutable.values()), dict(seen))
            tests.append(f"fingerprint(({', '.join(mutable)},), dict(seen)) == contents")
        self.test = " and ".join(tests) or "True"
        exec(_compiled(self.test), names)
        self.hold = names.pop("hold")

    def traced(self) -> None:
        """The trace is over. It may have filled caches, and drawn from torch's generator."""
        if self.doubt:
            return
        for memory in filter(_Memory.is_kept, self._memories):
            memory.note()
        draws, self._draws = self._draws, None
        self.doubt = draws[0] if draws and draws[1] != _torch_generator() else self._too_many_results()
        if self.doubt:
            self.test, self.hold = "False", lambda seen=(): False

    def _too_many_results(self) -> Mention | None:
        return next((memory.doubt for memory in self._memories if memory.doubt), None)

    def changed(self) -> Mention | None:
        """A variable that has another value by now."""
        for test, site in self._tests:
            try:
                if not eval(test, self.names):
                    return site
            except GONE:
                return site
        return None


@lru_cache(maxsize=256)
def _compiled(test: str) -> CodeType:
    return compile(f"def hold(seen=()):\n try: return {test}\n except GONE: return False", "<corelane guards>", "exec")


class _Memory:
    """What a function under `functools.cache` remembers, which may be older than its globals, or be changed since."""

    def __init__(self, memo: Any, site: Mention) -> None:
        self._memo, self._site = memo, site
        self.note()

    def note(self) -> None:
        """Take it as it is now."""
        self._hits, self._misses, *_ = self._memo.cache_info()
        self._results = list(islice(filterfalse(is_fixed, _results(self._memo)), _MOST_RESULTS + 1))
        self.doubt = self._site if len(self._results) > _MOST_RESULTS else None
        self._contents = fingerprint(self._results)

    def is_kept(self) -> bool:
        hits, misses, room, size = self._memo.cache_info()
        may_have_evicted = misses > self._misses and 0 < size == room
        if may_have_evicted or hits < self._hits or misses < self._misses:  # or it was cleared
            self._misses = math.inf
            return False
        self._hits, self._misses = hits, misses
        return not self._results or fingerprint(self._results) == self._contents


def _results(memo: Any) -> list[object]:
    """An unbounded cache keeps them in its table. A bounded one refers to them itself, before the table."""
    parts = [part for part in gc.get_referents(memo) if part is not vars(memo) and part is not memo.__wrapped__]
    table = next(part for part in reversed(parts) if type(part) is dict)
    others = set(map(id, [table, *table]))
    return [part for part in (*parts, *table.values()) if id(part) not in others]


def _torch_generator() -> object:
    return sys.modules["torch"].default_generator.get_state().tolist()


UNGUARDED = Guards((), {}, {}, NOWHERE)
