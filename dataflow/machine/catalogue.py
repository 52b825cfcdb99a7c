"""The built-in machines, and how a name or a path leads to a description."""

from __future__ import annotations

import os
import re
from functools import lru_cache
from pathlib import Path

from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.machine import reader
from corelane.dataflow.machine.description import Hardware

MACHINES = {
    "n150": ("wormhole", "wormhole_n150"),
    "n300": ("wormhole_n300",),
    "p100a": ("blackhole_p100a",),
    "p150": ("blackhole", "blackhole_p150"),
    "sunmmio": ("sunmmio_a4e",),
    "a100": ("a100_sxm", "nvidia_a100_sxm"),
    "h100": ("h100_sxm", "nvidia_h100_sxm"),
    "h200": ("h200_sxm", "nvidia_h200_sxm"),
    "b200": ("blackwell", "nvidia_b200"),
    "rtx4090": ("4090", "nvidia_rtx_4090"),
    "mi300x": ("amd_mi300x",),
    "tpu_v4": ("google_tpu_v4",),
    "tpu_v5e": ("v5e", "google_tpu_v5e"),
    "tpu_v5p": ("v5p", "google_tpu_v5p"),
    "opentpu": ("opentpu_130", "custom_open_tpu_130nm"),
    "generic": (),
}
"""Each machine that has a file beside this one, with its other names."""


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())


_BY_NAME = {_plain(alias): name for name, aliases in MACHINES.items() for alias in (name, *aliases)}


def _built_in(name: str) -> Path:
    if _plain(name) not in _BY_NAME:
        known = (alias for machine, aliases in MACHINES.items() for alias in (machine, *aliases[:1]))
        hint = reader.suggestion(name.lower(), known)
        raise ArgumentError(f"unknown machine {name!r}", hint=f"{hint} `corelane list-hardware` shows them all.")
    return Path(__file__).with_name("hardware") / f"{_BY_NAME[_plain(name)]}.toml"


@lru_cache(maxsize=64)
def _load(path: Path, version: object = None) -> Hardware:
    return reader.read(path, _built_in)


def find_hardware(name: str | os.PathLike[str]) -> Hardware:
    """The built-in machine of this name, in any letter case, or else the file at this path."""
    name = os.fspath(name)
    path = Path(os.path.expanduser(name))
    if _plain(name) in _BY_NAME or not (path.suffix.lower() == ".toml" or os.sep in name or os.path.isfile(path)):
        return _load(_built_in(name))
    if not os.path.isfile(path):
        raise ArgumentError(f"there is no hardware file {name!r}")
    status = path.stat()
    return _load(path, (status.st_ino, status.st_mtime_ns, status.st_size))
