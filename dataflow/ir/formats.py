"""Storage formats in the IR: the bits of each as formulas, and the boxes that a Map packs.

An element is a code of 4 or 8 bits. In a scaled format, each group along the last axis shares a byte, which is an
exponent. Codes and scales are int32 here. `runtime/memory/quantisation.py` has the same rules for arrays.
"""

from __future__ import annotations

import math

from corelane.dataflow import ir
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import DTYPES, Format, float32, int32, uint8
from corelane.dataflow.ir.formulas import Term, call, where

_TWO_TO_23 = 0x4B000000  # the float32 whose last bit counts 1


def packed_memories(kernel: ir.Kernel) -> list[ir.Tensor | ir.Ring | ir.Buffer]:
    found: list[ir.Tensor | ir.Ring | ir.Buffer] = [*kernel.tensors]
    for launch in kernel.launches:
        found += [*launch.rings, *walk.find([program.body for program in launch.programs], ir.Buffer)]
    return [memory for memory in found if memory.dtype.is_packed]


def stored_box(loop: ir.Map, store: ir.Store) -> tuple[ir.Region, tuple[ir.Var, ...]] | None:
    """The box that a Map's store fills, an element for each index, and the Map's index along each of its dimensions."""
    sizes: dict[ir.Expr, int] = dict(zip(loop.indices, loop.shape, strict=True))
    inner = set(walk.assigned([loop]))
    origin, axes, indices = [], [], []
    for axis, at in enumerate(store.indices):
        form = affine.linear(at)
        own = [term for term in form.terms if isinstance(term, ir.Var) and sizes.get(term, 0) > 1]
        rest = affine.Linear({term: n for term, n in form.terms.items() if term not in sizes}, form.offset)
        if len(own) > 1 or any(form.terms[var] != 1 for var in own) or inner & walk.variables(tuple(rest.terms)):
            return None
        origin.append(rest.expression())
        axes += [axis] * len(own)
        indices += own
    if len(set(indices)) < len(indices) or len(indices) < sum(size > 1 for size in loop.shape):
        return None
    return ir.Region(store.memory, tuple(origin), tuple(sizes[var] for var in indices), tuple(axes)), tuple(indices)


def _small(number: Term, less: int = 0) -> Term:
    """An integer below 2^23 as a float, without the conversion, which is slow on GPUs."""
    return (number | _TWO_TO_23).bits(float32) - float(2**23 + less)


def _power(scale: Term, shift: int) -> Term:
    """2^(scale - 127 - shift), which may be subnormal."""
    subnormal = Term(ex.const(1, int32)) << scale + (22 - shift)
    return where(scale > shift, scale - shift << 23, subnormal).bits(float32)


def _signed(size: Term, code: Term, bits: int) -> Term:
    return (size.bits(int32) | code << 32 - bits & -(2**31)).bits(float32)


def _e2m1_times_four(code: Term) -> Term:
    normal = (code << 22 & 7 << 22 | 1 << 30).bits(float32)  # 2, 3, 4, 6, 8, ..., of which the first two are too large
    return _signed(call("fmin", normal, normal * 2.0 - 4.0), code, 4)


def integer_value(code: Term, dtype: Format) -> Term:
    return (call("xor", code, 8) - 8 if dtype.kind == "int" else code).to(dtype.computed)


def float_value(code: Term, scale: Term | None, dtype: Format) -> Term:
    """What an element stands for, as a float32."""
    if dtype.is_integer:
        return _small(call("xor", code, 8), 8) if dtype.kind == "int" else _small(code)
    if scale is None:
        return _e2m1_times_four(code) * 0.25
    if dtype.element is None:
        return _signed(_small(code & 2 ** (dtype.bits - 1) - 1), code, dtype.bits) * _power(scale, dtype.bits - 2)
    if dtype.bits == 4:
        return _e2m1_times_four(code) * where(scale.equals(255), math.nan, _power(scale, 2))
    element = code.to(uint8).bits(DTYPES[dtype.element]).to(float32)
    return element * where(scale.equals(255), math.nan, _power(scale, 0))


def exponent(value: Term) -> Term:
    return value.bits(int32) >> 23 & 255


def scale_of(greatest: Term, dtype: Format) -> Term:
    """A group's scale, from the greatest `exponent` in it."""
    if dtype.element is None:
        return greatest
    return where(greatest.equals(255), 255, call("max", greatest - dtype.headroom, 0))


def code_of(value: Term, scale: Term | None, dtype: Format) -> Term:
    if dtype.is_integer:
        return value.to(int32) & 15
    if scale is None:
        return _e2m1_code(where(value.differs(value), 0.0, value))
    if dtype.element is None:
        return _mantissa_code(value, scale, dtype.bits)
    element = where(scale.equals(255), 0.0, value * (254 - scale << 23).bits(float32))
    if dtype.bits == 4:
        return _e2m1_code(element)
    within = call("fmin", call("fmax", element, -dtype.largest), dtype.largest)
    return within.to(DTYPES[dtype.element]).bits(uint8).to(int32)


def _e2m1_code(value: Term) -> Term:
    size = call("fmin", abs(value), 6.0)
    # Adding 2^22 rounds to a multiple of 0.5, which the last bits then count. Likewise for steps of 1 and of 2.
    halves, ones, twos = ((size + 2.0**power).bits(int32) for power in (22, 23, 24))
    return where(size < 2.0, halves, where(size < 4.0, ones + 2, twos + 4)) & 7 | value.bits(int32) >> 28 & 8


def _mantissa_code(value: Term, scale: Term, bits: int) -> Term:
    """Align the significand, dropping bits; round to nearest even; saturate. Zero has no sign."""
    raw, own, dropped = value.bits(int32), exponent(value), 25 - bits
    aligned = where(own > 0, raw & 2**23 - 1 | 2**23, 0) >> call("min", scale - own, 31)
    rounded = aligned + (2 ** (dropped - 1) - 1) + (aligned >> dropped & 1) >> dropped
    size = call("min", rounded, 2 ** (bits - 1) - 1)
    return where(size > 0, size | raw >> 31 & 2 ** (bits - 1), 0)
