"""TileLens's Python API, on Corelane's hardware descriptions and its GEMM analysis."""

import sys

from corelane.compat.tilelens.analysis import (
    BoundType,
    OptimizationReport,
    OptimizationSuggestion,
    PerformanceAnalyzer,
    RooflineModel,
    RooflineResult,
    TileConfig,
    TileSimulationResult,
    TileSimulator,
    save_html_report,
)
from corelane.compat.tilelens.devices import HardwareSpec, Precision, get_hardware, list_available_hardware

__all__ = [
    "BoundType",
    "HardwareSpec",
    "OptimizationReport",
    "OptimizationSuggestion",
    "PerformanceAnalyzer",
    "Precision",
    "RooflineModel",
    "RooflineResult",
    "TileConfig",
    "TileSimulationResult",
    "TileSimulator",
    "get_hardware",
    "list_available_hardware",
    "save_html_report",
]

# Scripts also import these names from the modules in which TileLens defines them.
for _module in (
    *("core", "core.analyzer", "core.roofline", "core.tile_simulator"),
    *("hardware", "hardware.database", "hardware.spec", "viz", "viz.visualizer"),
):
    sys.modules[f"{__name__}.{_module}"] = sys.modules[__name__]
