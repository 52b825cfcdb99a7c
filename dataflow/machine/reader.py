"""Reads a hardware file, version 1. docs/meshes.md describes the format."""

from __future__ import annotations

import codecs
import difflib
import json
import math
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.machine import faults
from corelane.dataflow.machine import quantities as q
from corelane.dataflow.machine.description import PRECISIONS, Hardware, Timing

VERSION = 1
_MOST_ROUTERS = 16384
_MOST_BYTES = 1 << 20
_TOO_DEEP = "its arrays or tables are nested too deeply"
_DEEP_KEY = r"""(?m)(?:^|[{,])[ \t\[]*+(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){1000}"""

_TABLES: dict[str, dict[str, Callable[[object], Any]]] = {
    "": {"version": q.count, "name": q.text, "title": q.text, "base": q.text},
    "cores": {
        "grid": q.extent,
        "clock": q.frequency,
        "max_circular_buffers": q.count,
        "registers": q.size,
        "tiled": q.flag,
        "reserved": q.size,
        "disabled_rows": q.numbers,
        "disabled_columns": q.numbers,
        "disabled": q.cores,
    },
    "memories": {},  # its keys are the user's names
    "compute": {**dict.fromkeys((*PRECISIONS, "vector"), q.operations), "passes": q.count},
    "dram": {"size": q.size, "bandwidth": q.bandwidth, "private": q.flag, "cache": q.size},
    "network": {
        "topology": q.choice("grid", "dual_torus", "crossbar"),
        "link": q.bandwidth,
        "packet": q.size,
        "routers": q.extent,
        "core_rows": q.rising,
        "core_columns": q.rising,
        "banks": q.positions,
        "multicast": q.flag,
        "slow_links": q.slow_links,
        "missing_links": q.missing_links,
    },
    "timing": {entry.name: q.efficiency if "efficiency" in entry.name else q.delay for entry in fields(Timing)},
}
_KEYS = [f"{table}.{key}".lstrip(".") for table, keys in _TABLES.items() for key in keys]

Figures = dict[str, Any]
"""A file's checked values by their dotted keys, in lower case. An unknown figure is None."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the known names, or else all of them."""
    names = list(known)
    near = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean `{near[0]}`?" if near else f"Use one of {', '.join(names)}."


def read(path: Path, locate: Callable[[str], Path]) -> Hardware:
    """`locate` finds the file of a built-in machine, for `base`."""
    try:
        return _assemble(_with_base(path, locate))
    except ArgumentError as error:
        message = error.message if len(error.message) < 400 else f"{error.message[:200]} ... {error.message[-100:]}"
        raise ArgumentError(f"{path}: {message}", hint=error.hint) from None
    except RecursionError:
        raise ArgumentError(f"{path}: {_TOO_DEEP}") from None
    except ValueError:  # Python neither reads nor writes an integer of thousands of digits
        raise ArgumentError(f"{path}: it has a number with too many digits") from None


def _with_base(path: Path, locate: Callable[[str], Path]) -> Figures:
    own = _figures(_parse(path))
    own = {"name": path.stem, "title": own.get("name", path.stem), **own}
    if "base" not in own:
        return own
    try:
        base = _with_base(locate(own["base"]), locate)
    except ArgumentError as error:
        raise ArgumentError(f"`base`: {error.message}", hint=error.hint) from None
    for table in {key.partition(".")[0] for key in own if "." in key}:
        inherited = base.get(f"{table}.source", "")
        own.setdefault(f"{table}.source", f"{path.name}, over {own['base']}. {inherited}".strip())
    if any(key.startswith("memories.") and key != "memories.source" for key in own):
        base = {key: value for key, value in base.items() if not key.startswith("memories.")}
    return {**base, **own}


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            raw = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ArgumentError(f"cannot read it: {error.strerror}") from None
    if len(raw) > _MOST_BYTES:
        raise ArgumentError("it is too large to be a hardware file")
    try:
        content = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        if re.search(_DEEP_KEY, content):  # the parser's time and memory are quadratic in a key's parts
            raise ArgumentError(_TOO_DEEP)
        return tomllib.loads(content.replace("\r\n", "\n").replace("\r", "\n").replace("\N{NO-BREAK SPACE}", " "))
    except UnicodeDecodeError as error:
        raise ArgumentError(f"byte {error.start} is not UTF-8", hint="Save the file as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        hint = 'Names and figures with a unit go in quotes: bandwidth = "288 GB/s".'
        raise ArgumentError(f"it is not valid TOML: {error}", hint=hint) from None


def _flattened(document: Mapping[str, Any]) -> Iterable[tuple[str, str, object]]:
    for name, value in document.items():
        table = name.strip().lower()
        if isinstance(value, dict):
            if not table or table not in _TABLES:
                raise ArgumentError(f"unknown table `[{name}]`", hint=suggestion(table, filter(None, _TABLES)))
            yield from ((table, key.strip().lower(), item) for key, item in value.items())
        else:
            yield "", table, value


def _figures(document: Mapping[str, Any]) -> Figures:
    version = next((value for key, value in document.items() if key.lower() == "version"), None)
    if version is None:
        raise ArgumentError("`version` is missing", hint=f"Start the file with `version = {VERSION}`.")
    if type(version) is int and version > VERSION:
        raise ArgumentError(f"`version` is {version}, and this Corelane reads {VERSION}", hint="Upgrade Corelane.")
    figures: Figures = {}
    for table, name, value in _flattened(document):
        key = f"{table}.{name}" if table else name
        reader = q.text if table and name == "source" else q.size if table == "memories" else _TABLES[table].get(name)
        if reader is None:
            elsewhere = [known for known in _KEYS if known.rpartition(".")[2] == name]
            near = f"Did you mean `{elsewhere[0]}`?" if elsewhere else suggestion(name, _TABLES[table])
            raise ArgumentError(f"unknown key `{key}`", hint=near)
        if key in figures:
            raise ArgumentError(f"`{key}` is given twice", hint="Keys are the same in any letter case. Remove one.")
        may_be_unknown = table not in ("", "memories") and reader is not q.text
        try:
            figures[key] = None if may_be_unknown and str(value).strip().lower() == "unknown" else reader(value)
        except ValueError as wanted:
            shown = json.dumps(value, default=str, ensure_ascii=False)
            raise ArgumentError(f"`{key}` cannot be {shown}", hint=f"It must be {wanted}.") from None
    return figures


def _table(figures: Figures, table: str) -> dict[str, Any]:
    entries = {key.partition(".")[2]: value for key, value in figures.items() if key.startswith(f"{table}.")}
    return {name: value for name, value in entries.items() if name != "source" and value is not None}


def _assemble(figures: Figures) -> Hardware:
    cores, memories, compute, dram, network, timing = (_table(figures, table) for table in _TABLES if table)
    if "grid" not in cores:
        raise ArgumentError("`cores.grid` is missing", hint="Add `grid = [rows, columns]` under [cores].")
    if not memories:
        raise ArgumentError("`[memories]` names no memory", hint='Add, for example, `l1 = "1 MiB"` under [memories].')
    grid = cores["grid"]
    _check_layout(grid, network)
    count = grid[0] * grid[1]
    hertz = cores.get("clock") or _nominal_clock(figures)

    def per_cycle(rate: q.Rate | None, sharers: int = 1) -> float | None:
        if rate is None:
            return None
        return rate.amount / (hertz or 1) / sharers if rate.per_second else rate.amount

    matrix = {name: rate for name in PRECISIONS if (rate := per_cycle(compute.get(name), count))}
    hardware = Hardware(
        name=figures["name"],
        title=figures["title"],
        grid=grid,
        memories=tuple(memories.items()),
        max_rings=cores.get("max_circular_buffers"),
        register_bytes=cores.get("registers"),
        tiled=cores.get("tiled", False),
        reserved_bytes=cores.get("reserved", 0),
        hertz=hertz,
        unit="ns" if hertz and "clock" not in cores else "cycles",
        matrix=matrix,
        passes=compute.get("passes", 1),
        vector=per_cycle(compute.get("vector"), count),
        dram_bytes=dram.get("size"),
        dram_rate=per_cycle(dram.get("bandwidth")),
        private_dram=dram.get("private", False),
        cache_bytes=dram.get("cache"),
        topology=network.get("topology", "grid"),
        link_rate=per_cycle(network.get("link")),
        packet_bytes=network.get("packet"),
        routers=network.get("routers"),
        core_rows=network.get("core_rows", ()),
        core_columns=network.get("core_columns", ()),
        banks=network.get("banks", ()),
        timing=Timing(**timing),
        sources={key.partition(".")[0]: value for key, value in figures.items() if key.endswith(".source")},
        multicast=network.get("multicast", True),
    )
    shares = [("network.missing_links", ends, 0.0) for (ends,) in network.get("missing_links", ())]
    for ends, rate in network.get("slow_links", ()):
        if not 1e-6 < (share := (per_cycle(rate) or 0) / (hardware.link_rate or math.inf)) <= 1:
            hint = "Give `network.link`, and a slow link at most that rate and more than a millionth of it."
            raise ArgumentError("a rate in `network.slow_links` does not fit `network.link`", hint=hint)
        shares.append(("network.slow_links", ends, share))
    return faults.with_links(faults.without_disabled(hardware, cores), shares)


def _nominal_clock(figures: Figures) -> float | None:
    """Without a clock, rates by the second are counted by the nanosecond, and rates by the cycle have no seconds."""
    by_second = {value.per_second: key for key, value in figures.items() if isinstance(value, q.Rate)}
    by_second |= {rate.per_second: "network.slow_links" for _, rate in figures.get("network.slow_links") or ()}
    if len(by_second) == 2:
        raise ArgumentError(
            f"`{by_second[True]}` is by the second and `{by_second[False]}` by the cycle, but `cores.clock` is unknown",
            hint='Add, for example, `clock = "1 GHz"` under [cores].',
        )
    return 1e9 if True in by_second else None


def _check_layout(grid: tuple[int, int], network: Mapping[str, Any]) -> None:
    key, routers = ("network.routers", network["routers"]) if "routers" in network else ("cores.grid", grid)
    if routers[0] * routers[1] > _MOST_ROUTERS:
        raise ArgumentError(f"`{key}` cannot be {list(routers)}", hint=f"It may have {_MOST_ROUTERS} places at most.")
    for axis, name in enumerate(("core_rows", "core_columns")):
        places = network.get(name, range(grid[axis]))
        if len(places) < grid[axis]:
            raise ArgumentError(
                f"`network.{name}` places {len(places)}, but `cores.grid` has {grid[axis]}",
                hint=f"List at least {grid[axis]}, or make the grid smaller.",
            )
        if places[-1] >= routers[axis]:
            culprit = f"network.{name}" if name in network else "cores.grid"
            raise ArgumentError(f"`{culprit}` lies outside `{key}`, {list(routers)}", hint="Enlarge `network.routers`.")
    for row, column in network.get("banks", ()):
        if row >= routers[0] or column >= routers[1]:
            message = f"`network.banks` has [{row}, {column}], which lies outside `{key}`, {list(routers)}"
            raise ArgumentError(message, hint="Positions are [row, column], counted from 0.")
