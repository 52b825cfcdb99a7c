"""`corelane list-hardware`, `gemm`, `compare` and `export-viz`: roofline analysis of a described matrix product."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from corelane.dataflow.errors import ArgumentError, CapacityError

if TYPE_CHECKING:
    from corelane.dataflow.timing.gemm import Gemm

_JSON_VERSION = 1


def register(commands: Any) -> None:
    listing = commands.add_parser("list-hardware", help="show the built-in machines")
    listing.set_defaults(action=_list_hardware)
    gemm = commands.add_parser("gemm", help="bound a tiled matrix product's speed on one device")
    gemm.add_argument("-d", "--device", default="h100", help="a machine's name or a hardware file (default: h100)")
    gemm.set_defaults(action=_gemm)
    compare = commands.add_parser("compare", help="the same on several devices")
    compare.add_argument("-o", "--output", "--output-html", metavar="FILE", help="also write the dashboard")
    export = commands.add_parser("export-viz", help="write the comparison as an offline dashboard")
    export.add_argument("-o", "--output", default="roofline.html", metavar="FILE", help="default: roofline.html")
    for parser in (compare, export):
        parser.add_argument("-d", "--devices", default="h100,tpu_v5e,tpu_v5p,a100", help="separated by commas")
        parser.add_argument("--title", default="Roofline analysis", help="of the dashboard")
        parser.set_defaults(action=_compare, with_table=parser is compare)
    for parser in (gemm, compare, export):
        for size in "mnk":
            parser.add_argument(f"-{size.upper()}", f"-{size}", dest=size, type=int, default=4096, help="default: 4096")
        parser.add_argument("-p", "--precision", default="bf16", help="fp64, fp32, tf32, fp16, bf16, fp8, int8 or int4")
        for flag, default in (("--tile-m", 128), ("--tile-n", 128), ("--tile-k", 64), ("--stages", 2)):
            parser.add_argument(flag, type=int, default=default, metavar="N", help=f"default: {default}")
    for parser in (listing, gemm, compare, export):
        parser.add_argument("--json", action="store_true", help="print JSON instead of tables")


def _print_json(**content: object) -> None:
    print(json.dumps({"version": _JSON_VERSION, **content}, indent=2))


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(name, overflow="fold") for name in rows[0]), box=box.SIMPLE_HEAD, pad_edge=False)
    for row in rows[1:]:
        table.add_row(*map(Text, row))
    console = Console()
    Console(width=console.width if console.is_terminal else 200).print(table)


def _list_hardware(options: argparse.Namespace) -> None:
    from corelane.dataflow.machine.catalogue import MACHINES, find_hardware
    from corelane.viewer import tables

    machines = [find_hardware(name) for name in MACHINES]
    if options.json:
        return _print_json(devices=list(map(tables.hardware_record, machines)))
    _print_table(tables.hardware_table(machines))
    print("Rates are dense peaks in TFLOP/s or TOP/s; - is none or unknown. --json gives each figure's source.")


def _analysed(options: argparse.Namespace, device: str) -> Gemm:
    from corelane.dataflow.machine.catalogue import find_hardware
    from corelane.dataflow.machine.cost import PRECISION_OF
    from corelane.dataflow.timing.gemm import Gemm, Tile, peak_of

    hardware, precision = find_hardware(device.strip()), options.precision.strip().lower()
    precision = PRECISION_OF.get(precision, precision)
    peak_of(hardware, precision)
    tile = Tile(options.tile_m, options.tile_n, options.tile_k, options.stages)
    return Gemm(hardware, options.m, options.n, options.k, tile, precision)


def _refuse_overflows(gemms: Sequence[Gemm]) -> None:
    if failed := [gemm for gemm in gemms if gemm.overflow]:
        lines = (f"on {gemm.hardware.name}, a tile of {gemm.tile} {gemm.overflow}" for gemm in failed)
        raise CapacityError("\n".join(lines), hint=failed[0].diagnostics[0].action)


def _gemm(options: argparse.Namespace) -> None:
    from corelane.viewer import tables

    gemm = _analysed(options, options.device)
    _refuse_overflows([gemm])
    if options.json:
        return _print_json(**tables.gemm_record(gemm))
    print(f"{tables.heading(gemm)}, on {gemm.hardware.title}")
    _print_table(tables.speed_table(gemm))
    _print_table(tables.tile_table(gemm))
    print(tables.diagnostics_text(gemm), tables.CAVEAT, sep="\n")


def _compare(options: argparse.Namespace) -> None:
    from corelane.viewer import dashboard, files, tables

    gemms = [_analysed(options, device) for device in options.devices.split(",") if device.strip()]
    if not gemms:
        raise ArgumentError("--devices names no device", hint="`corelane list-hardware` shows them all.")
    if options.output:
        files.write_text(options.output, dashboard.dashboard(options.title, gemms))
    if options.json:
        _print_json(results=list(map(tables.gemm_record, gemms)))
    else:
        if options.with_table:
            print(tables.heading(gemms[0]))
            _print_table(tables.comparison_table(gemms))
            _print_table(tables.recommendation_table(gemms))
            print(tables.CAVEAT)
        if options.output:
            print(f"Wrote {options.output}")
    _refuse_overflows(gemms)
