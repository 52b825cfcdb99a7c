"""The processor that code is made for."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from dataclasses import dataclass
from functools import cache
from typing import Any

from corelane.codegen.host.caches import Caches, find_caches
from corelane.codegen.llvm import builder as llvm
from corelane.dataflow.errors import ArgumentError, DeviceError

# The x86 levels that `cpu=` can hold code down to, each with a feature that shows that this processor has it.
_LEVELS = {"sse2": ("x86-64", "sse2"), "avx2": ("x86-64-v3", "avx2"), "avx512": ("x86-64-v4", "avx512vl")}
_LEVELS |= {"avx512_bf16": ("cooperlake", "avx512bf16")}
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # Linux's numbers


@dataclass(frozen=True)
class Cpu:
    triple: str
    name: str
    features: str
    vector_bytes: int
    registers: int
    native_half: bool
    caches: Caches
    dots: tuple[str, ...] = ()  # its kinds of dot-product instruction

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    def lanes(self, itemsize: int) -> int:
        return self.vector_bytes // itemsize

    @property
    def attributes(self) -> str:
        """Without these, LLVM splits 512-bit vectors in two."""
        bits = self.vector_bytes * 8
        return f'nounwind "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'

    def machine(self, level: int = 2) -> Any:
        return llvm.target_machine(self.triple, self.name, self.features, opt=level)


def cpu_count() -> int:
    """The CPUs that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def find_cpu(level: str = "native") -> Cpu:
    with llvm.LOCK:
        binding = llvm.binding()
        triple, name, has = binding.get_process_triple(), binding.get_host_cpu_name(), binding.FeatureMap()
        with contextlib.suppress(RuntimeError):  # on Arm, LLVM may know a processor only by its name
            has = binding.get_host_cpu_features()
    if level != "native":
        if level not in _LEVELS:
            raise ArgumentError(f"unknown cpu {level!r}", hint=f"Use native, {', '.join(_LEVELS)}.")
        if not has.get(_LEVELS[level][1]):
            raise DeviceError(f"this processor has no {level}")
    if not triple.startswith("x86"):
        return Cpu(triple, name, has.flatten(), 16, 32, True, find_caches())
    best = next(each for each in reversed(_LEVELS) if has.get(_LEVELS[each][1])) if level == "native" else level
    size = {"sse2": 16, "avx2": 32}.get(best, 64)
    name, features = (name, has.flatten()) if level == "native" else (_LEVELS[level][0], "")
    dots = _native_dots(has, size) if level == "native" else ("bf16", "vnni") if level == "avx512_bf16" else ()
    return Cpu(triple, name, features, size, 32 if size == 64 else 16, size > 16, find_caches(), dots)


def _native_dots(has: Any, vector_bytes: int) -> tuple[str, ...]:
    kinds = {
        "amx": vector_bytes == 64 and has.get("amx-bf16") and has.get("amx-int8") and _may_use_tiles(),
        "bf16": has.get("avx512bf16"),
        "vnni": has.get("avx512vnni" if vector_bytes == 64 else "avxvnni"),
    }
    return tuple(kind for kind, present in kinds.items() if present)


def _may_use_tiles() -> bool:
    """Linux ends a process that uses AMX without asking. The answer holds for all its threads, and its forks."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*request)
