"""GPU architectures as data: what the code generator must know of each."""

from __future__ import annotations

from dataclasses import dataclass

REGISTER_FILE = 65536  # 32-bit registers of one multiprocessor
MOST_THREADS = 1024


@dataclass(frozen=True)
class Architecture:
    name: str  # PTX's
    shared_bytes: int  # the most that one block may use
    multiprocessors: int
    tma: bool = False  # else copies use cp.async
    wgmma: bool = False  # else products use mma.sync
    clusters: bool = False  # blocks can reach each other's shared memory
    trades_registers: bool = False  # between warpgroups
    sleeps_at_barriers: bool = False  # else a thread polls an mbarrier
    converts_float8: bool = False  # by instructions
    vector_atomics: bool = False  # they need PTX 8.1


SM_80 = Architecture("sm_80", 163 * 1024, 108)
SM_90A = Architecture(
    "sm_90a",
    227 * 1024,
    132,
    tma=True,
    wgmma=True,
    clusters=True,
    trades_registers=True,
    sleeps_at_barriers=True,
    converts_float8=True,
    vector_atomics=True,
)
ARCHITECTURES = {(8, 0): SM_80, (9, 0): SM_90A}
"""By compute capability, with the sizes of an A100 and an H100. Code for sm_80 runs on any later GPU."""
