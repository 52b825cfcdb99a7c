"""Writes a report so that a failure leaves the old file as it was."""

from __future__ import annotations

import os
from pathlib import Path

from corelane.dataflow.errors import ArgumentError


def write_text(path: str | os.PathLike[str], text: str) -> Path:
    given = Path(path)
    content = text.encode(errors="replace")
    try:
        if given.exists() and not given.is_file():  # a device or a pipe cannot be replaced
            given.write_bytes(content)
            return given
        target = given.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = target.with_name(f".{target.name}.{os.getpid()}")
        try:
            draft.write_bytes(content)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ArgumentError(f"cannot write {given}: {error.strerror}") from None
    return given
