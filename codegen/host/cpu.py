"""The processor that code is made for."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

from corelane.codegen.llvm import builder as llvm
from corelane.dataflow.errors import ArgumentError, DeviceError

# The x86 levels that `cpu=` can hold code down to, each with a feature that shows that this processor has it.
_LEVELS = {"sse2": ("x86-64", "sse2"), "avx2": ("x86-64-v3", "avx2"), "avx512": ("x86-64-v4", "avx512vl")}


@dataclass(frozen=True)
class Cpu:
    triple: str
    name: str
    features: str
    vector_bytes: int
    registers: int
    native_half: bool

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


@cache
def find_cpu(level: str = "native") -> Cpu:
    with llvm.LOCK:
        binding = llvm.binding()
        triple, name, has = binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features()
    if level != "native":
        if level not in _LEVELS:
            raise ArgumentError(f"unknown cpu {level!r}", hint=f"Use native, {', '.join(_LEVELS)}.")
        if not has.get(_LEVELS[level][1]):
            raise DeviceError(f"this processor has no {level}")
    if not triple.startswith("x86"):
        return Cpu(triple, name, has.flatten(), 16, 32, True)
    best = next(each for each in reversed(_LEVELS) if has.get(_LEVELS[each][1])) if level == "native" else level
    size = {"sse2": 16, "avx2": 32, "avx512": 64}[best]
    name, features = (name, has.flatten()) if level == "native" else (_LEVELS[level][0], "")
    return Cpu(triple, name, features, size, 32 if size == 64 else 16, size > 16)
