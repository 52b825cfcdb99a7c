"""What the code generator must know of a GPU."""

from __future__ import annotations

from dataclasses import dataclass

REGISTER_FILE = 65536  # 32-bit registers of one multiprocessor
MOST_THREADS = 1024


@dataclass(frozen=True)
class Architecture:
    hopper: bool  # it has TMA and wgmma; any other GPU from sm_80 on gets cp.async and mma.sync
    shared_bytes: int  # the most that one block may use
    multiprocessors: int

    @property
    def name(self) -> str:
        return "sm_90a" if self.hopper else "sm_80"


H100 = Architecture(True, 227 * 1024, 132)
A100 = Architecture(False, 163 * 1024, 108)
