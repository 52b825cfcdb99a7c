"""Random gathers, scatters, shuffles and atomics, in parallel loops of a compute program on two cores."""

from types import SimpleNamespace

import numpy as np

import corelane as cl
from fuzz.cases import Array, Case, indented
from fuzz.choices import Choices, part


class Padded:
    """A tensor in the model: outside it, a read gives zero and a write does nothing."""

    def __init__(self, array):
        self.array = array

    def has(self, at):
        return all(0 <= index < size for index, size in zip(at, self.array.shape, strict=True))

    def __getitem__(self, at):
        return int(self.array[at]) if self.has(at) else 0

    def __setitem__(self, at, value):
        if self.has(at):
            self.array[at] = value


def _atomic(op, tensor, at, value):
    tensor[at] = {"add": np.add, "max": max}[op](tensor[at], value)


class IndexingCase(Case):
    def run_model(self, arguments):
        for core in range(2):
            model = SimpleNamespace(parallel=np.ndindex, zeros=lambda shape, dtype: np.zeros(shape, int))
            model.atomic, model.core = _atomic, lambda core=core: (0, core)
            self.scope(self.source, cl=model)["program"](*map(Padded, arguments))

    def run(self, arguments, settings):
        program = self.scope(self.source, cl=cl)["program"]

        @cl.kernel(grid=(1, 2), **settings)
        def kernel(x, table, out, sums):
            @cl.compute
            def compute():
                program(x, table, out, sums)

        kernel(*arguments)


class Writer:
    """Block `a` is filled from `x`. Each later loop writes the other block, a core's own part of `out`, or `sums`."""

    def __init__(self, draw):
        self.draw = draw
        self.dtype = draw.pick("float32", "int32", "bfloat16", "int16")
        self.shape = draw.pick(12, 32, 40, 3), draw.pick(32, 64, 48, 20, 96)

    @part
    def place(self, counts, inside):
        """Two indices. Those for a block stay `inside` it."""
        draw, result = self.draw, []
        for own, count, size in zip("ij", counts, self.shape, strict=True):
            divisor, factor = draw.pick((1, 1), (1, 1), (2, 1), (16, 1), (4, 1), (32, 1), (1, 2), (3, 1))
            offset = draw.pick(0, 0, 1, 16, 5, 32)
            formula, fits = f"{own} // {divisor} * {factor} + {offset}", (count - 1) // divisor * factor + offset < size
            if draw.chance(0.25):
                formula = draw.pick("table[i, 0]", f"table[me, 1] + {own}", f"{count - 1} - {own}", "i + j", "j", "i")
                fits = False
            result.append(formula if fits or not inside else f"({formula}) % {size}")
        return ", ".join(result)

    @part
    def value(self, counts, block):
        sources = [self.draw.pick(block, block, "x") for _ in range(self.draw.between(1, 2))]
        return " - ".join(f"{name}[{self.place(counts, name != 'x')}]" for name in sources)

    @part
    def loop(self, blocks):
        draw = self.draw
        counts = [draw.pick(size, size, size // 2, size - 1) for size in self.shape]
        value, kind = self.value(counts, blocks[0]), draw.pick("out", "block", "block", "sums")
        if kind == "block":
            row, column = (draw.pick(0, size - count) for count, size in zip(counts, self.shape, strict=True))
            line = f"{blocks[1]}[i + {row}, j + {column}] = {value}"
            blocks.reverse()
        elif kind == "out":
            place = draw.pick("i, j", "i + 3, j - 16", "2 * i, j", "j, i", "i + table[me, 0], j", "i, 2 * j + 1")
            line = f"out[me, {place}] = {value}"
        else:
            place = draw.pick("i, j", "table[i, 1], j", "i // 4, j + 2", "i, j // 16")
            line = f"cl.atomic(OP, sums, ({place}), {value})"
        test = draw.pick("", "", "i < table[me, 1] + 9", "j + i < 20 and j >= me", "j % 2 == 0", "x[i, j] > 0")
        return indented(f"for i, j in cl.parallel{tuple(counts)}:", indented(f"if {test}:", [line]) if test else [line])


def _write(draw):
    writer, blocks = Writer(draw), ["a", "b"]
    every = f"for i, j in cl.parallel{writer.shape}:"
    body = ["me = cl.core()[1]", *(f"{name} = cl.zeros({writer.shape}, {writer.dtype!r})" for name in blocks)]
    body += indented(every, [f"a[i, j] = x[{writer.place(writer.shape, inside=False)}]"])
    for _ in draw.repeats(0.7, 3, least=1):
        body += writer.loop(blocks)
    body += indented(every, [f"out[me, i + 64, j] = {blocks[0]}[i, j]"])
    lines = [f"OP = {draw.pick('add', 'max')!r}", *indented("def program(x, table, out, sums):", body)]
    arrays = (
        Array("x", writer.dtype, (draw.pick(64, 37), draw.pick(96, 50))),
        Array("table", "int32", (40, 2)),
        Array("out", writer.dtype, (2, 104, 96)),
        Array("sums", "int32" if "int" in writer.dtype else "float32", (20, 64)),
    )
    return "\n".join(lines) + "\n", arrays


def random_case(seed):
    return IndexingCase.written(_write, Choices(seed))
