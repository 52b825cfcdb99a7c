"""What is known of a chip: its sizes, rates and layout. None stands for a figure that is unknown."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

Position: TypeAlias = tuple[int, int]
Topology: TypeAlias = Literal["grid", "dual_torus", "crossbar"]

PRECISIONS = {"fp64": 8.0, "fp32": 4.0, "tf32": 4.0, "fp16": 2.0, "bf16": 2.0, "fp8": 1.0, "int8": 1.0, "int4": 0.5}
"""The number formats that a matrix unit may have a rate for, with the bytes of one element."""


@dataclass(frozen=True)
class Timing:
    """The delays and losses that data sheets leave out. Delays are in cycles."""

    transfer: float = 0.0  # to start a transfer and to see it complete
    hop: float = 0.0  # from one router to the next
    issue: float = 0.0  # between a processor's requests
    interleave: float = 0.0  # added to a request for a page of a tensor, to find its bank
    dram: float = 0.0  # added to an access to main memory
    dram_read: float = 0.0  # the least time that a bank spends on a read
    dram_short_write: float = 0.0  # the same for a write of under 128 bytes, which must read first
    multicast: float = 0.0  # to reserve a multicast's path, for each hop to its farthest core
    matmul: float = 0.0  # to start a block product
    matmul_tile: float = 0.0  # to feed the matrix unit, for each 32 x 32 x 32 of a product
    link_efficiency: float = 1.0  # the share of its rate that a link reaches
    dram_efficiency: float = 1.0
    blocked_efficiency: float = 1.0  # the share of that which is left to a write that other traffic has held up


@dataclass(frozen=True, eq=False)
class Hardware:
    """One chip. Rates are for a cycle: of one core (`matrix`, `vector`), of one link, or of all main memory."""

    name: str
    title: str
    grid: tuple[int, int]
    memories: tuple[tuple[str, int], ...]
    max_rings: int | None
    register_bytes: int | None  # of a core whose accumulators live in registers
    tiled: bool  # whether its cores keep blocks in the pages of `paging`
    reserved_bytes: int  # of such a core's first memory, which its code takes
    hertz: float | None  # cycles in a second
    unit: Literal["cycles", "ns"]  # a chip with rates by the second but no known clock counts in nanoseconds
    matrix: Mapping[str, float]  # operations, by precision; a multiply-add is two
    passes: int  # how many passes full precision takes; fewer are faster in proportion
    vector: float | None
    dram_bytes: int | None
    dram_rate: float | None
    private_dram: bool  # each core has main memory of its own
    cache_bytes: int | None  # shared by all cores, in front of main memory
    topology: Topology
    link_rate: float | None
    packet_bytes: int | None
    routers: tuple[int, int] | None  # the network's rows and columns, if it has more than the cores'
    core_rows: tuple[int, ...]  # where each row of cores is among the routers
    core_columns: tuple[int, ...]
    banks: tuple[Position, ...]  # the routers that main memory is attached to
    timing: Timing
    sources: Mapping[str, str]  # by table
    multicast: bool = True  # whether its routers can copy a packet for several cores
    link_shares: tuple[tuple[tuple[Position, Position], float], ...] = ()  # of `link_rate`, where not 1; 0 is missing

    @property
    def cores(self) -> int:
        return self.grid[0] * self.grid[1]

    @property
    def dram_gigabytes(self) -> float | None:
        """As a data sheet would give it, whether its gigabyte is decimal or binary."""
        return self.dram_bytes and self.dram_bytes / (1e9 if self.dram_bytes % 10**6 == 0 else 1 << 30)

    def per_second(self, rate: float | None) -> float | None:
        return None if rate is None or self.hertz is None else rate * self.hertz

    def peak(self, precision: str) -> float | None:
        """The whole chip's matrix operations in a second."""
        return self.per_second(self.matrix[precision] * self.cores) if precision in self.matrix else None
