"""Models of the x86 dot-product instructions, written from Intel's manual, for processors that lack them.

The vector instructions become plain LLVM IR. AMX's become calls of Python, which also holds the code to AMX's rules.
"""

import ctypes
import re
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy as np

from corelane.codegen.host.cpu import find_cpu
from corelane.codegen.llvm import builder
from corelane.runtime.targets.host import HOST, launcher

_MODELLED = re.compile(r"@llvm\.x86\.(ldtilecfg|tile|tdp|avx512bf16|avx512\.vpdp)")


def _vector_dot(name, lanes, is_float):
    sums, group, element = ("float", 2, "bfloat") if is_float else ("i32", 4, "i8")
    total, operand, wide = f"<{lanes} x {sums}>", f"<{lanes * group} x {element}>", f"<{lanes} x i32>"
    lines = [f"define internal {total} @{name}({total} %t0, {operand} %a, {operand} %b) {{"]
    lines += [f"%{x}w = bitcast {operand} %{x} to {wide}" for x in "ab"]
    for n in range(group):
        for x in "ab":
            lines.append(f"%{x}top{n} = shl {wide} %{x}w, splat (i32 {32 // group * n})")
            if is_float:
                lines.append(f"%{x}bits{n} = and {wide} %{x}top{n}, splat (i32 -65536)")
                lines.append(f"%{x}{n} = bitcast {wide} %{x}bits{n} to {total}")
            else:  # the first operand is unsigned, and the second signed
                lines.append(f"%{x}{n} = {'lshr' if x == 'a' else 'ashr'} {wide} %{x}top{n}, splat (i32 24)")
        lines.append(f"%p{n} = {'f' * is_float}mul {total} %a{n}, %b{n}")
        lines.append(f"%t{n + 1} = {'f' * is_float}add {total} %t{n}, %p{n}")
    return "\n".join([*lines, f"ret {total} %t{group}", "}"])


def _with_models(text):
    def defined(found):
        return _vector_dot(found[2], int(found[1]), "bf16" in found[2])

    return re.sub(r"declare <(\d+) x \w+> @(model\.avx512[\w.]+)\(.*", defined, _MODELLED.sub(r"@model.\1", text))


class Tiles:
    """One thread's AMX registers. `faults` lists what the hardware would have refused."""

    def __init__(self):
        self.registers, self.faults, self.products = None, [], 0
        byte, word = ctypes.c_uint8, ctypes.c_int64
        moves = {"tileloadd64": self.load, "tileloaddt164": self.load, "tilestored64": self.store}
        calls = {name: (move, byte, word, word) for name, move in moves.items()}
        calls |= {"ldtilecfg": (self.configure, word), "tilerelease": (self.release,), "tilezero": (self.zero, byte)}
        for kinds in ("f16ps", "ssd", "sud", "usd", "uud"):
            calls[f"tdpb{kinds}"] = (lambda *numbers, kinds=kinds: self.multiply(kinds, *numbers), byte, byte, byte)
        self.callbacks = {name: ctypes.CFUNCTYPE(None, *types)(self._noting(f)) for name, (f, *types) in calls.items()}

    def _noting(self, function):
        def call(*args):
            try:
                function(*args)
            except Exception as error:  # it could not pass through the kernel
                self.faults.append(error)

        return call

    def configure(self, address):
        palette = ctypes.string_at(address, 64)
        widths, heights = np.frombuffer(palette, "<u2", 16, 16), palette[48:]
        assert palette[:16] == bytes([1] + [0] * 15) and not widths[8:].any() and not any(heights[8:])
        assert max(widths) <= 64 and max(heights) <= 16
        self.registers = [np.zeros((heights[n], widths[n]), np.uint8) for n in range(8)]

    def release(self):
        self.registers = None

    def zero(self, number):
        self.registers[number][:] = 0

    def load(self, number, address, stride):
        for n, row in enumerate(self.registers[number]):
            ctypes.memmove(row.ctypes.data, address + n * stride, row.size)

    def store(self, number, address, stride):
        for n, row in enumerate(self.registers[number]):
            ctypes.memmove(address + n * stride, row.ctypes.data, row.size)

    def multiply(self, kinds, *numbers):
        assert len(set(numbers)) == 3
        c, a, b = (self.registers[number] for number in numbers)
        if kinds == "f16ps":
            c, (a, b) = (
                c.view(np.float32),
                ((x.view(np.uint16).astype(np.uint32) << 16).view(np.float32) for x in (a, b)),
            )
        else:
            c, types = c.view(np.int32), {"s": np.int8, "u": np.uint8}
            a, b = a.view(types[kinds[0]]).astype(np.int32), b.view(types[kinds[1]]).astype(np.int32)
        with np.errstate(all="ignore"):
            c += np.einsum("mkg,kng->mn", a.reshape(len(c), len(b), -1), b.reshape(len(b), c.shape[1], -1))
        self.products += 1


@contextmanager
def modelled(*dots):
    """Kernels that are first launched in here, on one thread, run as if the processor had these instructions."""
    cpu, tiles, optimised = replace(find_cpu(), dots=dots), Tiles(), builder.optimised
    for name, callback in tiles.callbacks.items():
        builder.binding().add_symbol(f"model.{name}", ctypes.cast(callback, ctypes.c_void_p).value)
    with (
        mock.patch.object(launcher, "cpu_of", lambda job: cpu),
        mock.patch.object(HOST, "fingerprint", lambda: f"modelled {id(tiles)} {dots}"),
        mock.patch("corelane.runtime.cache.store"),
        mock.patch.object(builder, "optimised", lambda text, *args, **kw: optimised(_with_models(text), *args, **kw)),
    ):
        yield tiles
    assert not tiles.faults and tiles.registers is None
