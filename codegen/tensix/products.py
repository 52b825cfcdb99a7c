"""The instructions of a Multiply: which tiles the unpackers fetch, and what the matrix unit does with each pair.

The step's tiles are visited in boustrophedon order, so each product keeps one operand of the last in its source
register. The unpackers' addresses are stepped by Tensix instructions, which lets their processor run ahead. The sixteen
MVMULs of a phase are recorded once, and replayed.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby, pairwise

from corelane.codegen.tensix import isa
from corelane.codegen.tensix.chips import Coprocessor
from corelane.codegen.tensix.layout import FACE, TILE, local_layout, page_bytes
from corelane.codegen.tensix.steps import Multiply, page_of
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex

Place = tuple[int, int]  # the row and column of a tile of the result
_PHASE = 16  # instructions
_FIRST_STRIDE = 2  # of the scalar unit's registers. Those before it are the two unpackers' addresses


def operands(s: Multiply) -> tuple[ir.Region, ir.Region]:
    """Those for SrcA and SrcB: the unit computes SrcB @ SrcA."""
    return s.b, s.a


def is_turned(s: Multiply) -> bool:
    return page_of(s.b, 0, 0).transposed


def inner_tiles(s: Multiply) -> int:
    return -(-s.a.shape[1] // TILE)


def fetched_bytes(rows: int, columns: int, a: ir.Region, b: ir.Region) -> int:
    """What the unpackers read for so many tiles of a result, at each place along the inner axis."""
    return _cost(_visits(rows, columns, a, b), a, b)


def _cost(places: list[Place], a: ir.Region, b: ir.Region) -> int:
    runs = (len(list(groupby(place[axis] for place in places))) for axis in range(2))
    return sum(count * page_bytes(operand.dtype) for count, operand in zip(runs, (a, b), strict=True))


def _visits(rows: int, columns: int, a: ir.Region, b: ir.Region) -> list[Place]:
    """Along the rows or down the columns, whichever fetches the larger tiles less often."""
    along = [(i, j) for i in range(rows) for j in range(columns)[:: (-1) ** i]]
    down = [(i, j) for j in range(columns) for i in range(rows)[:: (-1) ** j]]
    return min(along, down, key=lambda places: _cost(places, a, b))


def _order(s: Multiply) -> list[Place]:
    return _visits(-(-s.a.shape[0] // TILE), -(-s.b.shape[1] // TILE), s.a, s.b)


def _offset(region: ir.Region, row: int, column: int) -> int:
    """Of a tile from the region's first, in the unpackers' units of 16 bytes."""
    assert not isinstance(region.memory, ir.Tensor)
    shape, steps = region.memory.shape, dict(zip(region.axes, (row, column), strict=True))
    page = local_layout(shape).page(shape, [ex.index(TILE * steps.get(axis, 0)) for axis in range(len(shape))])
    return (ex.constant(page) or 0) * page_bytes(region.dtype) // 16


def unpacking(unit: Coprocessor, s: Multiply) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The instructions that set the strides, and those that fetch all the tiles at one place along the inner axis.

    Register n holds unpacker n's address, and is left at its first tile for the next place.
    """
    order = _order(s)
    fetches = [(0, _offset(s.b, 0, 0)), (1, _offset(s.a, 0, 0))]
    for (row, _), (i, j) in pairwise(order):
        fetches.append((0, _offset(s.b, 0, j)) if i == row else (1, _offset(s.a, i, 0)))
    afterwards = [(0, _offset(s.b, 1, 0)), (1, _offset(s.a, 0, 1))]
    registers: dict[int, int] = {}
    words = []
    for n, (unpacker, offset) in enumerate(fetches):
        following = next(at for which, at in fetches[n + 1 :] + afterwards if which == unpacker)
        stride = registers.setdefault(following - offset, _FIRST_STRIDE + len(registers))
        words += isa.configure_from(unpacker, unit.unpackers[unpacker] + isa.UNPACKER_ADDRESS)
        words += [isa.unpack(unpacker, hand_over=True), isa.add_registers(unpacker, stride)]
    strides = (word for stride, register in registers.items() for word in isa.set_register(register, stride))
    return tuple(strides), tuple(words)


def recording(unit: Coprocessor, turned: bool) -> list[int]:
    """One phase, for the replay buffer.

    For each column of faces, SrcB runs through its groups of eight rows, and SrcA alternates two faces.
    """
    words, back = [isa.replay(_PHASE * turned, _PHASE, record=True)], 2 if turned else 1
    for column in range(2):
        modes = [0, 1, 0, back, 0, 1, 0, 3 if column else 3 - back]
        rows = [group // 4 * TILE + column * FACE + group % 2 * 8 for group in range(8)]
        words += [isa.mvmul(unit, mode, row) for mode, row in zip(modes, rows, strict=True)]
    return words


def preparation(unit: Coprocessor, s: Multiply) -> list[int]:
    """The one address mode that depends on how SrcA's faces lie."""
    return [isa.SETTLE, *isa.address_mode(unit, 1, a=FACE if is_turned(s) else 2 * FACE, b=8), isa.reset_counters()]


def multiplying(s: Multiply) -> Iterator[tuple[int, list[int]]]:
    """For each product at one place along the inner axis, its tile of Dst and its instructions."""
    order, columns = _order(s), -(-s.b.shape[1] // TILE)
    for (i, j), (next_i, next_j) in pairwise([*order, (-1, -1)]):
        phases = [isa.replay(_PHASE * is_turned(s), _PHASE)] * s.phases
        yield i * columns + j, [*phases, isa.reset_counters(release_a=j != next_j, release_b=i != next_i)]
