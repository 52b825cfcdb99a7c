"""TileLens's analysers and their results. DRAM traffic here counts reuse through a cache or a multicast."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from corelane.compat.tilelens.devices import HardwareSpec, Precision
from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.timing.gemm import Gemm, Tile
from corelane.dataflow.timing.roofline import Roofline
from corelane.dataflow.timing.units import rate_text, time_text
from corelane.viewer import dashboard, files, tables


class BoundType(StrEnum):
    COMPUTE_BOUND = "COMPUTE_BOUND"
    MEMORY_BOUND = "MEMORY_BOUND"


@dataclass
class TileConfig:
    tile_m: int = 128
    tile_n: int = 128
    tile_k: int = 64
    pipeline_stages: int = 2
    precision: Precision = Precision.BF16
    accum_precision: Precision = Precision.FP32

    def __post_init__(self) -> None:
        self.precision, self.accum_precision = Precision(self.precision), Precision(self.accum_precision)
        self._tile()

    def _tile(self) -> Tile:
        return Tile(self.tile_m, self.tile_n, self.tile_k, self.pipeline_stages)


class RooflineResult:
    """A predicted upper bound."""

    def __init__(self, name: str, precision: Precision, roofline: Roofline, gemm: Gemm | None = None) -> None:
        self._roofline, self.hardware_name, self.precision = roofline, name, precision
        self.total_flops, self.total_bytes = roofline.operations, roofline.nbytes
        self.operational_intensity, self.ridge_point = roofline.intensity, roofline.ridge
        self.peak_tflops, self.memory_bandwidth_gbs = roofline.peak / 1e12, roofline.bandwidth / 1e9
        seconds = gemm.seconds if gemm else roofline.time
        self.execution_time_ms = seconds * 1e3
        self.attainable_gflops = roofline.operations / seconds / 1e9
        self.attainable_tflops = self.attainable_gflops / 1e3
        self.bound_type = BoundType.MEMORY_BOUND if (gemm or roofline).is_memory_bound else BoundType.COMPUTE_BOUND
        self.compute_efficiency_pct = 100 * self.attainable_tflops / self.peak_tflops
        self.bandwidth_utilization_pct = 100 * roofline.nbytes / seconds / roofline.bandwidth

    def summary(self) -> str:
        return (
            f"{self.hardware_name} in {self.precision}: {self.bound_type.lower().replace('_', '-')}, with "
            f"{self.operational_intensity:,.1f} FLOP/byte and the ridge at {self.ridge_point:,.0f}. Predicted: at most "
            f"{rate_text(self.attainable_tflops * 1e12)}, or {time_text(self.execution_time_ms / 1e3)}."
        )


class RooflineModel:
    def __init__(self, hardware: HardwareSpec, precision: Precision = Precision.BF16, sparse: bool = False) -> None:
        self.hardware, self.precision = hardware, Precision(precision)
        self.peak_tflops = hardware.compute.get_peak_tflops(precision, sparse)
        self.bandwidth_gbs = hardware.memory.hbm_bandwidth_gbs or math.inf
        self.ridge_point = self.peak_tflops * 1e3 / self.bandwidth_gbs

    def evaluate(self, total_flops: float, total_bytes: float) -> RooflineResult:
        if not (0 <= total_flops < math.inf and 0 < total_bytes < math.inf):
            message = f"a roofline needs operations >= 0 and bytes > 0, not {total_flops} and {total_bytes}"
            raise ArgumentError(message)
        roofline = Roofline(total_flops, total_bytes, self.peak_tflops * 1e12, self.bandwidth_gbs * 1e9)
        return RooflineResult(self.hardware.name, self.precision, roofline)


class TileSimulationResult:
    def __init__(self, gemm: Gemm, config: TileConfig) -> None:
        self._gemm, self.hardware_name, self.tile_config = gemm, gemm.hardware.title, config
        self.gemm_m, self.gemm_n, self.gemm_k = gemm.m, gemm.n, gemm.k
        self.a_tile_sram_kb, self.b_tile_sram_kb = (nbytes / 1024 for nbytes in gemm.stage_bytes)
        self.c_tile_sram_kb = gemm.accumulator_bytes / 1024
        self.total_sram_required_kb = (gemm.operand_bytes + gemm.accumulator_bytes) / 1024
        self.hardware_sram_limit_kb = gemm.sram_capacity / 1024
        self.sram_utilization_pct = 100 * gemm.sram_bytes / gemm.sram_capacity
        self.sram_overflow, self.active_blocks_per_sm = bool(gemm.overflow), gemm.resident_tiles
        self.total_grid_tiles, self.total_waves = gemm.tiles, gemm.waves
        self.tail_wave_penalty_pct = 100 * (math.ceil(gemm.waves) - gemm.waves)
        self.ideal_hbm_bytes, self.actual_hbm_bytes = gemm.ideal_bytes, gemm.dram_bytes
        self.no_reuse_hbm_bytes = gemm.loaded_bytes
        self.tile_reuse_factor = gemm.dram_bytes / gemm.ideal_bytes
        self.effective_arithmetic_intensity = 2 * gemm.m * gemm.n * gemm.k / gemm.dram_bytes

    def summary(self) -> str:
        return tables.plain_text(tables.tile_table(self._gemm))


class TileSimulator:
    def __init__(self, hardware: HardwareSpec) -> None:
        self.hardware = hardware

    def simulate_gemm(self, M: int, N: int, K: int, tile_config: TileConfig | None = None) -> TileSimulationResult:
        config = tile_config or TileConfig()
        precisions = Precision(config.precision).value, Precision(config.accum_precision).value
        return TileSimulationResult(Gemm(self.hardware._chip, M, N, K, config._tile(), *precisions), config)


@dataclass(frozen=True)
class OptimizationSuggestion:
    category: str
    severity: str
    message: str
    action_item: str


class OptimizationReport:
    """`no_reuse_result` is the roofline that TileLens itself would give, with our figures for the chip."""

    def __init__(self, tile_result: TileSimulationResult) -> None:
        gemm, name = tile_result._gemm, tile_result.hardware_name
        self._gemm, self.hardware_name, self.tile_result = gemm, name, tile_result
        precision, accumulator = Precision(gemm.precision), Precision(gemm.accumulator)
        self.roofline_result = RooflineResult(name, precision, gemm.roofline, gemm)
        self.no_reuse_result = RooflineResult(name, precision, gemm.without_reuse)
        found = gemm.diagnostics
        self.suggestions = [OptimizationSuggestion(d.category, d.severity, d.message, d.action) for d in found]
        best = gemm.recommended.tile if gemm.recommended else None
        self.optimal_tile_config = best and TileConfig(best.m, best.n, best.k, best.stages, precision, accumulator)

    def summary(self) -> str:
        gemm = self._gemm
        speed = [] if gemm.overflow else [tables.plain_text(tables.speed_table(gemm))]
        ending = f"{tables.diagnostics_text(gemm)}\n{tables.CAVEAT}"
        heading = f"{tables.heading(gemm)}, on {self.hardware_name}"
        return "\n\n".join([heading, *speed, self.tile_result.summary(), ending])


class PerformanceAnalyzer:
    def __init__(self, hardware: HardwareSpec) -> None:
        self.hardware = hardware

    def analyze_gemm(self, M: int, N: int, K: int, tile_config: TileConfig | None = None) -> OptimizationReport:
        return OptimizationReport(TileSimulator(self.hardware).simulate_gemm(M, N, K, tile_config))


def save_html_report(
    filepath: str | os.PathLike[str],
    roofline_results: Sequence[RooflineResult],
    tile_results: Sequence[TileSimulationResult] | None = None,
    title: str = "Roofline analysis",
) -> str:
    """Write the dashboard, and return its path."""
    gemms = [result._gemm for result in tile_results or ()]
    shown = {(gemm.hardware.title, gemm.roofline.operations, gemm.dram_bytes) for gemm in gemms}
    others = [r for r in roofline_results if (r.hardware_name, r.total_flops, r.total_bytes) not in shown]
    page = dashboard.dashboard(title, gemms, [(result.hardware_name, result._roofline) for result in others])
    return str(files.write_text(filepath, page))
