"""Progress bars, which are shown only on a terminal and leave nothing behind."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def progress_bar(description: str, *, animated: bool = True) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with how much is done, and of how much. An animated bar redraws itself from a thread."""
    if not sys.stderr.isatty():
        yield lambda done, total: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, auto_refresh=animated) as bar:
        task = bar.add_task(description, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total, refresh=not animated)


def tracked(items: Sequence[T], description: str) -> Iterator[T]:
    """The items, under a bar that has no thread to disturb a timing."""
    with progress_bar(description, animated=False) as advance:
        for done, item in enumerate(items):
            advance(done, len(items))
            yield item
