"""Closed-form analysis of a tiled matrix product that is only described: its memory, traffic, waves and bound."""

from __future__ import annotations

import math
import operator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from typing import Literal, NamedTuple

from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.machine.description import PRECISIONS, Hardware
from corelane.dataflow.machine.reader import suggestion
from corelane.dataflow.timing.roofline import Roofline
from corelane.dataflow.timing.units import bytes_text, rate_text, size_text

_LARGEST = 1 << 40
_REGISTER_SHARE = 0.75  # what accumulators may take; addresses and operands need the rest
_NEAR_BEST = 1.05  # the bound leaves out what loads cost on the chip, so fewer of them are worth this much
_SIDE_STEP, _LONGEST_SIDE = 32, 4096
_DEPTHS, _STAGES = (64, 32, 16), (4, 3, 2)


def positive(name: str, value: object) -> int:
    try:
        number = 0 if isinstance(value, bool) else operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        number = 0
    if not 0 < number <= _LARGEST:
        raise ArgumentError(f"{name} must be a whole number from 1 to 2**40, not {value!r}")
    return number


def peak_of(hardware: Hardware, precision: str) -> float:
    """The chip's operations a second, or an error that says which figure is missing."""
    if precision not in PRECISIONS:
        raise ArgumentError(f"unknown precision {precision!r}", hint=suggestion(precision, PRECISIONS))
    if hardware.hertz is None or hardware.dram_rate is None:
        raise ArgumentError(
            f"the {'clock' if hardware.hertz is None else 'DRAM bandwidth'} of {hardware.name} is unknown",
            hint="A hardware file can supply it, with a built-in machine as its `base`.",
        )
    if (peak := hardware.peak(precision)) is None:
        known = f"Its rates are for {', '.join(hardware.matrix)}." if hardware.matrix else ""
        raise ArgumentError(f"{hardware.name} has no known rate for {precision}", hint=known)
    return peak


@dataclass(frozen=True)
class Tile:
    m: int = 128
    n: int = 128
    k: int = 64
    stages: int = 2

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, positive(name if name == "stages" else f"the tile's {name.upper()}", value))

    def __str__(self) -> str:
        return f"{self.m} x {self.n} x {self.k}, {self.stages} stage{'s' * (self.stages != 1)}"


def _sides(size: int) -> list[int]:
    """For each number of tiles along an axis, the shortest side that covers it. A longer one only adds padding."""
    shortest: dict[int, int] = {}
    for side in range(_SIDE_STEP, _LONGEST_SIDE + 1, _SIDE_STEP):
        shortest.setdefault(-(-size // side), side)
    return [_SIDE_STEP // 2, *shortest.values()] if size < 2 * _SIDE_STEP else list(shortest.values())


class Diagnostic(NamedTuple):
    severity: Literal["CRITICAL", "WARNING", "INFO"]
    category: Literal["SRAM", "BANDWIDTH", "TILING", "PRECISION"]
    message: str
    action: str


@dataclass(frozen=True)
class Gemm:
    """`C[m, n] = A[m, k] @ B[k, n]` on a chip. Every speed is an upper bound, at the chip's peak rates."""

    hardware: Hardware
    m: int
    n: int
    k: int
    tile: Tile
    precision: str = "bf16"
    accumulator: str = "fp32"

    def __post_init__(self) -> None:
        for name in "mnk":
            object.__setattr__(self, name, positive(name.upper(), getattr(self, name)))

    # One core's memory.

    @property
    def stage_bytes(self) -> tuple[float, float]:
        """Of one tile of A, and one of B."""
        element, tile = PRECISIONS[self.precision], self.tile
        return tile.m * tile.k * element, tile.k * tile.n * element

    @property
    def operand_bytes(self) -> float:
        return self.tile.stages * sum(self.stage_bytes)

    @property
    def accumulator_bytes(self) -> float:
        return self.tile.m * self.tile.n * PRECISIONS[self.accumulator]

    @property
    def sram_bytes(self) -> float:
        return self.operand_bytes + (0 if self.hardware.register_bytes else self.accumulator_bytes)

    @property
    def sram_capacity(self) -> int:
        return self.hardware.memories[0][1]

    @property
    def resident_tiles(self) -> int:
        """How many tiles' buffers fit on a core at once. It is 0 for an impossible tile."""
        registers = (self.hardware.register_bytes or math.inf) * _REGISTER_SHARE
        return int(min(self.sram_capacity / self.sram_bytes, registers / self.accumulator_bytes))

    # The tiles on the cores.

    @property
    def tile_grid(self) -> tuple[int, int]:
        return -(-self.m // self.tile.m), -(-self.n // self.tile.n)

    @property
    def tiles(self) -> int:
        return math.prod(self.tile_grid)

    @property
    def waves(self) -> float:
        return self.tiles / self.hardware.cores

    @property
    def sharing(self) -> Literal["cache", "multicast", "none"]:
        hardware = self.hardware
        if hardware.cache_bytes:
            return "cache"
        return "multicast" if hardware.topology != "crossbar" and hardware.cores > 1 else "none"

    @cached_property
    def _passes(self) -> tuple[float, float, int]:
        """How often A and B are read from DRAM, and the tiles that the busiest core computes."""
        (down, across), hardware = self.tile_grid, self.hardware
        if self.sharing == "none":
            return across, down, math.ceil(self.waves)
        if self.sharing == "multicast":  # a row of cores shares its tiles of A, and a column those of B
            ways = [(-(-across // columns), -(-down // rows)) for rows, columns in (hardware.grid, hardware.grid[::-1])]
            a, b = min(ways, key=lambda way: (math.prod(way), way[0] * self.m + way[1] * self.n))
            return a, b, a * b
        # A wave covers a band of rows and moves along it. Its cores keep in step, so each strip is fetched once for
        # them all. What fits in the cache beside a wave's strips is not fetched again.
        spare, line = hardware.cache_bytes or 0, self.k * PRECISIONS[self.precision]
        bands = []
        for rows in range(1, min(down, hardware.cores) + 1):
            columns = min(across, hardware.cores / rows)
            keeps_a = (rows * self.tile.m + columns * self.tile.n) * line <= spare
            keeps_b = (rows * self.tile.m + self.n) * line <= spare
            bands.append((1 if keeps_a else across / columns, 1 if keeps_b else -(-down // rows)))
        return *min(bands, key=lambda band: band[0] * self.m + band[1] * self.n), math.ceil(self.waves)

    @property
    def tail_idle(self) -> float:
        """The share of all cores' time in which they have no tile."""
        return 1 - self.waves / self._passes[2]

    @property
    def padding(self) -> float:
        """The share of the tiles' arithmetic that lies outside the matrices."""
        tile = self.tile
        return 1 - self.m * self.n * self.k / (self.tiles * tile.m * tile.n * -(-self.k // tile.k) * tile.k)

    # Traffic and speed.

    def _traffic(self, a: float, b: float) -> float:
        return (self.m * self.k * a + self.k * self.n * b + self.m * self.n) * PRECISIONS[self.precision]

    @property
    def ideal_bytes(self) -> float:
        return self._traffic(1, 1)

    @property
    def dram_bytes(self) -> float:
        return self._traffic(*self._passes[:2])

    @property
    def loaded_bytes(self) -> float:
        """What enters and leaves the cores. Without reuse, all of it would be DRAM traffic."""
        return self._traffic(*self.tile_grid[::-1])

    @cached_property
    def roofline(self) -> Roofline:
        peak = peak_of(self.hardware, self.precision)
        bandwidth = self.hardware.per_second(self.hardware.dram_rate) or math.inf
        return Roofline(2.0 * self.m * self.n * self.k, self.dram_bytes, peak, bandwidth)

    @property
    def without_reuse(self) -> Roofline:
        return replace(self.roofline, nbytes=self.loaded_bytes)

    @property
    def _usable(self) -> Roofline:
        return replace(self.roofline, peak=self.roofline.peak * (1 - self.tail_idle) * (1 - self.padding))

    @property
    def unshared(self) -> Roofline:
        """Like `without_reuse`, but with idle cores and padding counted, so that it compares with `attainable`."""
        return replace(self._usable, nbytes=self.loaded_bytes)

    @property
    def seconds(self) -> float:
        """With idle cores and padding counted."""
        return self._usable.time

    @property
    def attainable(self) -> float:
        return self._usable.attainable

    @property
    def is_memory_bound(self) -> bool:
        return self._usable.is_memory_bound

    # Advice.

    def _deepest(self, m: int, n: int) -> Gemm | None:
        """With a tile of these sides that fits, pads K by under 1% if it can, and holds the most of it."""
        depths = sorted(_DEPTHS, key=lambda k: max(-self.k % k / self.k, 0.01))
        if not replace(self, tile=Tile(m, n, min(_DEPTHS), min(_STAGES))).resident_tiles:
            return None
        options = (replace(self, tile=Tile(m, n, k, stages)) for k in depths for stages in _STAGES)
        return next(option for option in options if option.resident_tiles)

    @cached_property
    def recommended(self) -> Gemm | None:
        """Of the tiles that fit, are nearly the fastest and are no slower than this, the one that loads the least."""
        fitting = [self] if self.resident_tiles and self.tile.stages > 1 else []
        limit = self.seconds if fitting else math.inf
        for m in _sides(self.m):
            fitting += filter(None, takewhile(bool, (self._deepest(m, n) for n in _sides(self.n))))
        limit = min(limit, _NEAR_BEST * min((option.seconds for option in fitting), default=0.0))
        near = [option for option in fitting if option.seconds <= limit * (1 + 1e-9)]
        return min(near, key=lambda option: (option.loaded_bytes, round(option.seconds / limit, 9)), default=None)

    @property
    def reason(self) -> str:
        """Why the recommended tile is better than this one, or that none is."""
        best = self.recommended
        if best is None:
            return "Not even the smallest tile fits."
        if best.tile == self.tile:
            return f"No tile that fits is {_NEAR_BEST - 1:.0%} faster, or as fast with fewer loads."
        gains = []
        if self.is_memory_bound and best.dram_bytes < self.dram_bytes:
            gains.append(f"moves {bytes_text(best.dram_bytes)} of DRAM, not {bytes_text(self.dram_bytes)}")
        if best.tail_idle < self.tail_idle - 0.005:
            gains.append(f"leaves the cores idle {best.tail_idle:.0%} of the time, not {self.tail_idle:.0%}")
        if best.padding < self.padding - 0.005:
            gains.append(f"spends {best.padding:.0%} of its arithmetic on padding, not {self.padding:.0%}")
        if best.loaded_bytes < self.loaded_bytes and not self.is_memory_bound:
            gains.append(f"loads {bytes_text(best.loaded_bytes)} into the cores, not {bytes_text(self.loaded_bytes)}")
        if self.tile.stages == 1:
            gains.append("overlaps its loads with arithmetic")
        if self.overflow:
            gains = [f"fits, and keeps the cores {1 - best.tail_idle:.0%} busy"]
        return f"It {'; '.join(gains) or 'is a little faster'}."

    @property
    def overflow(self) -> str:
        """Why the tile is impossible, or nothing."""
        if self.sram_bytes > self.sram_capacity:
            return f"needs {size_text(self.sram_bytes)} of SRAM on a core, which has {size_text(self.sram_capacity)}"
        if not self.resident_tiles:
            room = size_text((self.hardware.register_bytes or 0) * _REGISTER_SHARE)
            return f"needs {size_text(self.accumulator_bytes)} of accumulators, and a core's registers hold {room}"
        return ""

    @property
    def diagnostics(self) -> list[Diagnostic]:
        roofline, best, found = self.roofline, self.recommended, []
        retile = "No tile fits." if best is None else f"No other tile is {_NEAR_BEST - 1:.0%} faster."
        if best is not None and (self.overflow or best.seconds < 0.999 * self.seconds):
            retile = f"A tile of {best.tile} is predicted to allow {rate_text(best.attainable)}."
        if self.overflow:
            return [Diagnostic("CRITICAL", "SRAM", f"The tile {self.overflow}.", retile)]
        if self.is_memory_bound:
            text = f"DRAM is the limit: {roofline.intensity:.1f} FLOP/byte, where the ridge is at {roofline.ridge:.0f}."
            found.append(Diagnostic("WARNING", "BANDWIDTH", text, retile))
        elif self.unshared.is_memory_bound:
            text = f"Without reuse through the {self.sharing}, DRAM would hold it to "
            action = "Order the tiles so that those that run together share their rows and columns."
            found.append(Diagnostic("INFO", "BANDWIDTH", f"{text}{rate_text(self.unshared.attainable)}.", action))
        if self.tail_idle > 0.1:
            idle = f"leave them idle {self.tail_idle:.0%} of the time"
            text = f"{self.tiles:,} tiles on {self.hardware.cores} cores {idle}."
            found.append(Diagnostic("WARNING", "TILING", text, retile))
        if self.padding > 0.1:
            text = f"{self.padding:.0%} of the arithmetic is on padding."
            found.append(Diagnostic("WARNING", "TILING", text, retile))
        if self.tile.stages == 1:
            text = "With one stage, loads cannot overlap arithmetic, as this bound takes them to."
            found.append(Diagnostic("WARNING", "SRAM", text, "Use two stages or more."))
        if PRECISIONS[self.precision] > 1 and "fp8" in self.hardware.matrix:
            if (gain := self.seconds / replace(self, precision="fp8").seconds) > 1.1:
                text = f"fp8 is predicted to allow {gain:.1f}x the speed."
                found.append(Diagnostic("INFO", "PRECISION", text, "Use it if the product can bear the rounding."))
        return found
