"""Guards: one flat test, written for each trace, that all the variables which it could read are as they were.

h0['helper'] is v0 and h1.__code__ is v1 and (h2['SCALE'] is v2 or fingerprint(h2['SCALE']) == f2)
    and fingerprint((h3['CONFIG'], h4.cell_contents), dict(seen)) == contents
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

from corelane.dataflow.errors import NOWHERE, Span
from corelane.dataflow.frontend.guards.fingerprints import Seen, fingerprint, is_fixed
from corelane.dataflow.frontend.guards.reach import NAMES, Mention, Reach

GONE = (KeyError, ValueError, AttributeError, TypeError)  # from reading a variable that has been deleted


class Guards:
    """Made before a trace, so that they fail if the trace itself changes what it reads.

    `hold(seen)` takes the objects that were met in keying a call, since the code may ask whether an argument `is` a
    global. If there is a `doubt`, something cannot be guarded, and they never hold.
    """

    hold: Callable[..., bool]

    def __init__(self, functions: Sequence[object], arguments: Mapping[str, object], seen: Seen, span: Span) -> None:
        reach = Reach(functions, arguments, span)
        self.doubt = reach.doubt
        self.names: dict[str, Any] = {"fingerprint": fingerprint, "GONE": GONE, "seen": ()}
        self.test = "False"  # an expression over `names`, which may raise one of GONE
        self._tests: list[tuple[str, Mention]] = []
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
        for n, memo in enumerate(reach.memos):
            names[f"m{n}"] = _uncleared(memo)
            tests.append(f"m{n}()")
        if mutable:
            names["contents"] = fingerprint(tuple(mutable.values()), dict(seen))
            tests.append(f"fingerprint(({', '.join(mutable)},), dict(seen)) == contents")
        self.test = " and ".join(tests) or "True"
        exec(_compiled(self.test), names)
        self.hold = names.pop("hold")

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


def _uncleared(memo: Any) -> Callable[[], bool]:
    """A test that a function under `functools.cache` has kept its results, which may be older than its globals."""
    most = memo.cache_info().misses

    def test() -> bool:
        nonlocal most
        most = max(most, now := memo.cache_info().misses)
        return bool(now == most)

    return test


UNGUARDED = Guards((), {}, {}, NOWHERE)
