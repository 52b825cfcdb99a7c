"""Compiled kernels on disk. An entry is a zip file, written whole or not at all, with checksums."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import tempfile
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from corelane.runtime.version import VERSION

_INDEX = "index.json"
_MOST_ENTRIES = 4096


@dataclass(frozen=True)
class Artifact:
    """A compiled kernel, as the cache stores it."""

    files: Mapping[str, bytes]  # by the ending of the file's name, such as "ll" or "ptx"
    facts: Mapping[str, Any] = field(default_factory=dict)  # JSON that `load` needs
    notes: Sequence[str] = ()  # the build report: which paths were taken, and why


def folder() -> Path:
    if chosen := os.environ.get("CORELANE_CACHE_DIR"):
        return Path(chosen)
    import platformdirs

    return Path(platformdirs.user_cache_dir("corelane"))


@cache
def _compiler() -> str:
    """The release, and the state of its files, which in a checkout change without it."""
    root = Path(__file__).parent.parent
    stamps = []
    for part in ("dataflow", "polyhedral", "codegen", "runtime"):
        for directory, folders, files in os.walk(root / part):
            folders[:] = sorted(name for name in folders if name != "__pycache__")
            states = ((name, os.stat(os.path.join(directory, name))) for name in sorted(files))
            stamps += [(name, state.st_size, state.st_mtime_ns) for name, state in states]
    return f"{VERSION} {stamps}"


def key(*parts: str) -> str:
    return hashlib.sha256("\0".join((_compiler(), *parts)).encode()).hexdigest()


def fetch(name: str) -> Artifact | None:
    """The entry, or None if it is missing or damaged."""
    try:
        with zipfile.ZipFile(folder() / f"{name}.zip") as entry:
            index = json.loads(entry.read(_INDEX))
            return Artifact({file: entry.read(file) for file in index["files"]}, index["facts"], index["notes"])
    except (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return None


def store(name: str, artifact: Artifact) -> None:
    """Keep an entry if the folder allows. A cache that cannot be written only costs time."""
    with contextlib.suppress(OSError):
        home = folder()
        home.mkdir(parents=True, exist_ok=True, mode=0o700)
        handle, draft = tempfile.mkstemp(dir=home, suffix=".part")
        try:
            with open(handle, "wb") as file, zipfile.ZipFile(file, "w") as entry:
                index = {"files": list(artifact.files), "facts": artifact.facts, "notes": list(artifact.notes)}
                entry.writestr(_INDEX, json.dumps(index))
                for ending, content in artifact.files.items():
                    entry.writestr(ending, content)
            os.replace(draft, home / f"{name}.zip")
        finally:
            Path(draft).unlink(missing_ok=True)
        if name.endswith("00"):  # now and then
            _trim(home)


def _trim(home: Path) -> None:
    entries = sorted(home.glob("[0-9a-f]" * 64 + ".zip"), key=lambda path: path.stat().st_mtime)
    for path in entries[:-_MOST_ENTRIES]:
        path.unlink(missing_ok=True)
