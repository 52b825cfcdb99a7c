"""Fresh names for declarations and variables."""

from __future__ import annotations


class Names:
    """Hands out names that are unique in a kernel."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._tried: dict[str, int] = {}  # the last suffix of each wish

    def fresh(self, wish: str) -> str:
        name = wish = wish if wish.isidentifier() and wish.strip("_") else "t"
        while name in self._taken:
            self._tried[wish] = self._tried.get(wish, 1) + 1
            name = f"{wish}_{self._tried[wish]}"
        self._taken.add(name)
        return name
