"""Fresh names for declarations and variables."""

from __future__ import annotations

from itertools import count


class Names:
    """Hands out names that are unique in a kernel."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def fresh(self, wish: str) -> str:
        wish = wish if wish.isidentifier() and wish.strip("_") else "t"
        name = next(n for i in count(1) if (n := wish if i == 1 else f"{wish}_{i}") not in self._taken)
        self._taken.add(name)
        return name
