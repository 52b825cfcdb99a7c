"""Inline PTX, for what LLVM has no instruction for."""

from __future__ import annotations

from collections.abc import Sequence

from corelane.codegen.llvm.builder import Function, Value, i32

GLOBAL, SHARED, CLUSTER = "ptr addrspace(1)", "ptr addrspace(3)", "ptr addrspace(7)"
ATTRIBUTES = ("attributes #0 = { convergent nounwind }", "attributes #1 = { nounwind willreturn memory(none) }")
_CONSTRAINTS = {"i1": "b", "i16": "h", "i32": "r", "i64": "l", "float": "f", "double": "d", GLOBAL: "l", "ptr": "l"}


def asm(
    f: Function,
    text: str,
    *args: Value | int,
    out: Sequence[str] = (),
    tied: Sequence[Value] = (),
    pure: bool = False,
) -> list[Value]:
    """Results of types `out`, or the new values of `tied`, are $0 onwards. The arguments follow them.

    Unless it is `pure`, the text keeps its place among memory accesses, and is never cloned into divergent paths.
    """
    values = [i32(arg) if isinstance(arg, int) else arg for arg in args]
    values = [f.convert("ptrtoint", value, "i32") if value.type in (SHARED, CLUSTER) else value for value in values]
    types = [value.type for value in tied] or list(out)
    constraints = ["=" + _CONSTRAINTS[type] for type in types] + [_CONSTRAINTS[value.type] for value in values]
    constraints += [str(n) for n in range(len(tied))] + ([] if pure else ["~{memory}"])
    result = "void" if not types else types[0] if len(types) == 1 else "{" + ", ".join(types) + "}"
    operands = ", ".join(map(str, [*values, *tied]))
    effects = "" if pure else "sideeffect "
    call = f'call {result} asm {effects}"{text}", "{",".join(constraints)}"({operands}) #{int(pure)}'
    if not types:
        f.emit(call)
        return []
    whole = f.op(result, call)
    if len(types) == 1:
        return [whole]
    return [f.op(type, f"extractvalue {whole}, {n}") for n, type in enumerate(types)]


def one(f: Function, type: str, text: str, *args: Value | int, pure: bool = False) -> Value:
    return asm(f, text, *args, out=[type], pure=pure)[0]


def masked_xor(f: Function, value: Value, mask: Value, other: Value, exclusive: bool = True) -> Value:
    """`value & mask ^ other`, or with `|`, as one instruction. ptxas makes two of it if two operands are constants."""
    table = 0xF0 & 0xCC ^ 0xAA if exclusive else 0xF0 & 0xCC | 0xAA
    return one(f, "i32", f"lop3.b32 $0, $1, $2, $3, {table};", value, mask, other, pure=True)


def operands(first: int, count: int) -> str:
    """`{$first, ...}`."""
    return "{" + ", ".join(f"${first + n}" for n in range(count)) + "}"


def special(f: Function, name: str) -> Value:
    return f.call("i32", f"llvm.nvvm.read.ptx.sreg.{name}")


def to_bits(f: Function, value: Value) -> Value:
    """The value as an integer of at least 8 bits."""
    if value.type == "i1":
        return f.convert("zext", value, "i8")
    return f.convert("bitcast", value, {"float": "i32", "double": "i64"}.get(value.type, value.type))


def from_bits(f: Function, bits: Value, type: str) -> Value:
    return f.compare("ne", bits, 0) if type == "i1" else f.convert("bitcast", bits, type)


def resized(f: Function, value: Value, type: str, signed: bool = False) -> Value:
    widens = int(type[1:]) > int(value.type[1:])
    return f.convert(("sext" if signed else "zext") if widens else "trunc", value, type)


def shuffle(f: Function, mode: str, value: Value, lane: Value | int) -> Value:
    """Another lane's value, of any type. `mode` is "bfly", "idx" or "up"."""
    bits = to_bits(f, value)

    def word(part: Value) -> Value:
        clamp, other = i32(0 if mode == "up" else 31), i32(lane) if isinstance(lane, int) else lane
        return f.call("i32", f"llvm.nvvm.shfl.sync.{mode}.i32", i32(-1), resized(f, part, "i32"), other, clamp)

    result = resized(f, word(bits), bits.type)
    if bits.type == "i64":
        high = resized(f, word(f.binary("lshr", bits, 32)), "i64")
        result = f.binary("or", result, f.binary("shl", high, 32))
    return from_bits(f, result, value.type)


def transposed(f: Function, words: Sequence[Value], lane: Value) -> list[Value]:
    """Among four neighbouring lanes, lane m's word n becomes lane n's word m."""
    words = list(words)
    for bit in (1, 2):
        upper = f.compare("ne", f.binary("and", lane, bit), 0)
        for low in (n for n in range(4) if not n & bit):
            a, b = words[low], words[low + bit]
            theirs = shuffle(f, "bfly", f.select(upper, a, b), bit)
            words[low], words[low + bit] = f.select(upper, theirs, a), f.select(upper, b, theirs)
    return words
