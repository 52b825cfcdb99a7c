"""The figures of the roofline commands, worded once for the terminal, the dashboard and JSON."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from corelane.dataflow.machine.catalogue import MACHINES
from corelane.dataflow.machine.description import Hardware
from corelane.dataflow.timing.gemm import Gemm
from corelane.dataflow.timing.units import bytes_text, rate_text, size_text, time_text

Table = list[list[str]]
"""Its first row is the heading."""

CAVEAT = "Speeds are predicted upper bounds, at the chip's peak rates."


def bandwidth_text(hardware: Hardware) -> str:
    if (rate := hardware.per_second(hardware.dram_rate)) is not None:
        return f"{rate / 1e9:,.5g} GB/s"
    return "unknown" if hardware.dram_rate is None else f"{hardware.dram_rate:,.0f} B/cycle"


def _limit(memory_bound: bool) -> str:
    return "memory-bound" if memory_bound else "compute-bound"


def heading(gemm: Gemm) -> str:
    return f"GEMM {gemm.m} x {gemm.n} x {gemm.k} in {gemm.precision}, tile {gemm.tile}"


def hardware_table(machines: Sequence[Hardware]) -> Table:
    def peak(hardware: Hardware, precision: str) -> str:
        rate = hardware.peak(precision)
        return "-" if rate is None else f"{rate / 1e12:,.4g}"

    precisions = ("bf16", "fp8", "int8")
    rows = [["name", "chip", "cores", "SRAM a core", "DRAM", *precisions]]
    for one in machines:
        sram, peaks = size_text(sum(size for _, size in one.memories)), [peak(one, each) for each in precisions]
        rows.append([one.name, one.title, str(one.cores), sram, bandwidth_text(one), *peaks])
    return rows


def hardware_record(hardware: Hardware) -> dict[str, Any]:
    return {
        **{"name": hardware.name, "title": hardware.title, "aliases": MACHINES.get(hardware.name, ())},
        **{"cores": hardware.cores, "grid": hardware.grid, "memory_bytes": dict(hardware.memories)},
        "dram_bytes_per_second": hardware.per_second(hardware.dram_rate),
        "cache_bytes": hardware.cache_bytes,
        "peak_flops": {precision: hardware.peak(precision) for precision in hardware.matrix},
        "sources": dict(hardware.sources),
    }


def speed_table(gemm: Gemm) -> Table:
    ours, plain = gemm.roofline, gemm.unshared
    return [
        ["predicted", "this chip" if gemm.sharing == "none" else f"with {gemm.sharing} reuse", "no reuse"],
        ["limit", _limit(gemm.is_memory_bound), _limit(plain.is_memory_bound)],
        [f"speed (peak {rate_text(ours.peak)})", rate_text(gemm.attainable), rate_text(plain.attainable)],
        ["time", time_text(gemm.seconds), time_text(plain.time)],
        [f"FLOP/byte (ridge {ours.ridge:.0f})", f"{ours.intensity:,.1f}", f"{plain.intensity:,.1f}"],
        [f"DRAM traffic (least {bytes_text(gemm.ideal_bytes)})", *(bytes_text(r.nbytes) for r in (ours, plain))],
        ["reload factor", *(f"{r.nbytes / gemm.ideal_bytes:.1f}x" for r in (ours, plain))],
    ]


def accumulator_text(gemm: Gemm) -> str:
    return f"{size_text(gemm.accumulator_bytes)} in {'registers' if gemm.hardware.register_bytes else 'SRAM'}"


def tile_table(gemm: Gemm) -> Table:
    used, capacity, best = gemm.sram_bytes, gemm.sram_capacity, gemm.recommended
    return [
        ["on each core", ""],
        ["buffering", f"{gemm.tile.stages} x {size_text(sum(gemm.stage_bytes))} of operands"],
        ["accumulator", accumulator_text(gemm)],
        ["both together", size_text(gemm.operand_bytes + gemm.accumulator_bytes)],
        ["SRAM use", f"{size_text(used)} of {size_text(capacity)} ({used / capacity:.0%})"],
        ["tail waves", f"{gemm.tiles:,} tiles in {gemm.waves:,.2f} waves; cores idle {gemm.tail_idle:.0%}"],
        ["recommended tile", "none fits" if best is None else f"{best.tile} ({rate_text(best.attainable)})"],
        ["why", gemm.reason],
    ]


def comparison_table(gemms: Sequence[Gemm]) -> Table:
    rows = [["device", "limit", "predicted", "time", "no reuse", "FLOP/byte", "ridge", "SRAM", "waves"]]
    for gemm in gemms:
        speeds = [rate_text(gemm.attainable), time_text(gemm.seconds), rate_text(gemm.unshared.attainable)]
        limit = "memory" if gemm.is_memory_bound else "compute"
        predicted = ["tile too large", "-", "-", "-"] if gemm.overflow else [limit, *speeds]
        sram, roof = f"{gemm.sram_bytes / gemm.sram_capacity:.0%}", gemm.roofline
        intensities = f"{roof.intensity:,.0f}", f"{roof.ridge:,.0f}"
        rows.append([gemm.hardware.name, *predicted, *intensities, sram, f"{gemm.waves:,.2f}"])
    return rows


def recommendation_table(gemms: Sequence[Gemm]) -> Table:
    rows = [["device", "recommended tile", "predicted", "why"]]
    for gemm in gemms:
        best = gemm.recommended
        found = ["none", "-"] if best is None else [str(best.tile), rate_text(best.attainable)]
        rows.append([gemm.hardware.name, *found, gemm.reason])
    return rows


def gemm_record(gemm: Gemm) -> dict[str, Any]:
    def speed(flops: float, nbytes: float, memory_bound: bool) -> dict[str, Any] | None:
        operations, bound = gemm.roofline.operations, "memory" if memory_bound else "compute"
        figures = {"tflops": flops / 1e12, "seconds": operations / flops, "bound": bound}
        traffic = {"dram_bytes": nbytes, "reload_factor": nbytes / gemm.ideal_bytes, "intensity": operations / nbytes}
        return None if gemm.overflow else {**figures, **traffic}

    plain = gemm.without_reuse
    return {
        **{"device": gemm.hardware.name, "m": gemm.m, "n": gemm.n, "k": gemm.k, "precision": gemm.precision},
        **{"tile": asdict(gemm.tile), "fits": not gemm.overflow, "reuse": gemm.sharing},
        "predicted": speed(gemm.attainable, gemm.dram_bytes, gemm.is_memory_bound),
        "no_reuse": speed(plain.attainable, plain.nbytes, plain.is_memory_bound),
        "no_reuse_same_cores": speed(gemm.unshared.attainable, plain.nbytes, gemm.unshared.is_memory_bound),
        **{"peak_tflops": plain.peak / 1e12, "ridge": plain.ridge},
        **{"sram_bytes": gemm.sram_bytes, "sram_capacity": gemm.sram_capacity},
        **{"operand_bytes": gemm.operand_bytes, "accumulator_bytes": gemm.accumulator_bytes},
        **{"tiles": gemm.tiles, "waves": gemm.waves, "tail_idle": gemm.tail_idle},
        "recommended_tile": gemm.recommended and asdict(gemm.recommended.tile),
        "recommended_tflops": gemm.recommended and gemm.recommended.attainable / 1e12,
        "recommended_reason": gemm.reason,
        "diagnostics": [diagnostic._asdict() for diagnostic in gemm.diagnostics],
    }


def plain_text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def diagnostics_text(gemm: Gemm) -> str:
    lines = [f"{d.severity} ({d.category}): {d.message}\n  {d.action}" for d in gemm.diagnostics]
    return "\n".join(lines) or "Nothing stands out."
