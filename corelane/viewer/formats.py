"""The kinds of file that studies can be saved as."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from corelane.dataflow.errors import ArgumentError
from corelane.viewer import exports, page, wiring
from corelane.viewer.study import Study

Writer = Callable[[Sequence[Study]], str]

_WRITERS: dict[str, Writer] = {
    ".html": page.page,
    ".svg": exports.still,
    ".dot": lambda studies: wiring.dot([wiring.graph(study.scenes) for study in studies]),
    ".json": exports.perfetto,
}


def writer_for(path: str | os.PathLike[str]) -> Writer:
    if (writer := _WRITERS.get(Path(path).suffix.lower())) is None:
        hint = f"End its name in one of {', '.join(_WRITERS)}."
        raise ArgumentError(f"cannot tell what to write to {path}", hint=hint)
    return writer
