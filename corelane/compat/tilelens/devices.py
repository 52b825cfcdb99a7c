"""Our hardware descriptions, under TileLens's names and in its units."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from enum import StrEnum

from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.machine.catalogue import MACHINES, find_hardware
from corelane.dataflow.machine.description import PRECISIONS, Hardware
from corelane.dataflow.timing.gemm import peak_of
from corelane.viewer import tables


class Precision(StrEnum):
    FP64 = "fp64"
    FP32 = "fp32"
    TF32 = "tf32"
    FP16 = "fp16"
    BF16 = "bf16"
    FP8 = "fp8"
    INT8 = "int8"
    INT4 = "int4"

    @classmethod
    def _missing_(cls, value: object) -> Precision | None:
        return cls.__members__.get(str(value).upper())

    @property
    def byte_size(self) -> float:
        return PRECISIONS[self.value]

    @property
    def bits(self) -> int:
        return round(8 * self.byte_size)


class UnknownDevice(ArgumentError, KeyError):
    """Scripts for TileLens catch KeyError."""


@dataclass(frozen=True)
class _Memory:
    hbm_bandwidth_gbs: float | None
    hbm_capacity_gb: float | None
    sram_per_core_kb: float
    l2_cache_mb: float
    num_compute_units: int
    register_file_kb_per_core: float


@dataclass(frozen=True)
class _Compute:
    dense_tflops: dict[Precision, float]
    _chip: Hardware = field(repr=False)

    def get_peak_tflops(self, precision: Precision | str, sparse: bool = False) -> float:
        if sparse:
            raise ArgumentError("only dense rates are described", hint="Leave `sparse` out.")
        return peak_of(self._chip, Precision(precision).value) / 1e12


class HardwareSpec:
    """What `get_hardware` returns. A figure that is unknown is None."""

    def __init__(self, chip: Hardware) -> None:
        self._chip, self.name = chip, chip.title
        bandwidth = chip.per_second(chip.dram_rate)
        self.memory = _Memory(
            hbm_bandwidth_gbs=bandwidth and round(bandwidth / 1e9, 6),
            hbm_capacity_gb=chip.dram_gigabytes,
            sram_per_core_kb=chip.memories[0][1] / 1024,
            l2_cache_mb=(chip.cache_bytes or 0) / 2**20,
            num_compute_units=chip.cores,
            register_file_kb_per_core=(chip.register_bytes or 0) / 1024,
        )
        peaks = {Precision(name): round(peak / 1e12, 6) for name in chip.matrix if (peak := chip.peak(name))}
        self.compute = _Compute(peaks, chip)

    def __repr__(self) -> str:
        return f"<HardwareSpec {self.name}>"

    def summary(self) -> str:
        return tables.plain_text(tables.hardware_table([self._chip]))


def get_hardware(name_or_alias: str | os.PathLike[str]) -> HardwareSpec:
    """A built-in machine by any of its names, or a hardware file."""
    try:
        return HardwareSpec(find_hardware(name_or_alias))
    except ArgumentError as error:
        raise UnknownDevice(error.message, hint=error.hint) from None


def list_available_hardware() -> list[HardwareSpec]:
    return [get_hardware(name) for name in MACHINES if name != "generic"]
