"""The matmul on AMX, whose eight registers each hold 16 rows of 64 bytes.

Four hold a 32 x 32 tile of sums, two hold a's part of a step, and two b's. They are configured at the start of each
matmul and released at its end, so no other code finds them changed, and no thread sleeps with them.
"""

from __future__ import annotations

from collections.abc import Iterator

from corelane.codegen.host.boxes import chunks, nest
from corelane.codegen.host.core import Place
from corelane.codegen.host.dots import TILE_BYTES, TILE_ROWS
from corelane.codegen.host.matmul import MatmulCode
from corelane.codegen.llvm.builder import Value, i64

_LEFT, _RIGHT = 4, 6  # the first register of each operand
_PALETTE = bytes([1, *[0] * 15, *[TILE_BYTES, 0] * 8, *[0] * 16, *[TILE_ROWS] * 8, *[0] * 8])


class TileMatmulCode(MatmulCode):
    def _amx(self, name: str, *operands: Value | int) -> None:
        """A number names a register."""
        self.f.call("void", f"llvm.x86.{name}", *(Value("i8", str(x)) if isinstance(x, int) else x for x in operands))

    def _transfer(self, name: str, register: int, place: Place, row: int, column: int) -> None:
        pitch = self.f.mul(i64(place.strides[0]), 4)
        self._amx(name, register, self.address(place, [row, column]), pitch)

    def _unrolling(self) -> int:
        return TILE_ROWS

    def _multiply(self) -> None:
        text = "".join(f"\\{byte:02X}" for byte in _PALETTE)
        if (line := f'@palette = private constant [64 x i8] c"{text}", align 64') not in self.layout.module.lines:
            self.layout.module.lines.append(line)
        self._amx("ldtilecfg", Value("ptr", "@palette"))
        super()._multiply()
        self._amx("tilerelease")

    def _strips(self) -> Iterator[tuple[Value, int]]:
        for row, height in chunks(self, self._s.dst.shape[0], self._tiling.rows):
            yield i64(row), height

    def _tile(self, row: Value, height: int, panel: Value, width: int) -> None:
        assert self._tiling.dot
        f, side = self.f, self._tiling.width
        a, b = self.moved(self._a, [row, 0]), self.moved(self._b, [0, panel, 0]).along([0, 2])
        c = self.moved(self._c, [row, f.mul(panel, side)])
        rows, columns = (range(-(-size // TILE_ROWS)) for size in (height, width))
        corners = {2 * i + j: (i * TILE_ROWS, j * TILE_ROWS) for i in rows for j in columns}
        in_place = c.dtype is self._dtype and c.strides[1] == 1 and height % TILE_ROWS == width % TILE_ROWS == 0
        sums = c if in_place else Place(self.scratch("sums", 4 * side * side), (side, 1), self._dtype)
        for register, corner in corners.items():
            if in_place and self._s.accumulate:
                self._transfer("tileloadd64", register, c, *corner)
            else:
                self._amx("tilezero", register)
        with f.loop(0, self._depth, TILE_ROWS) as k:
            for i in rows:
                self._transfer("tileloadd64", _LEFT + i, self.moved(a, [0, k]), i * TILE_ROWS, 0)
                for j in columns:
                    if i == 0:  # b streams past, and this load leaves a's strip in the first-level cache
                        self._transfer("tileloaddt164", _RIGHT + j, self.moved(b, [k, 0]), 0, j * TILE_ROWS)
                    self._amx(self._tiling.dot.instruction, 2 * i + j, _LEFT + i, _RIGHT + j)
            self._prefetch_upcoming()
        for register, corner in corners.items():
            self._transfer("tilestored64", register, sums, *corner)
        if not in_place:
            with nest(self, [height]) as (r,):
                for start, count in chunks(self, width, TILE_ROWS):
                    self._finish(self.read(self.address(sums, [r, start]), self._dtype, count), c, [r, start], count)
