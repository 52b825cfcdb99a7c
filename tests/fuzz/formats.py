"""Random kernels on packed tensors, in both languages. Each comes with a `model`, which says the same in NumPy."""

import ml_dtypes
import numpy as np
from format_rules import GROUPS, awkward, rounded

import corelane as cl
import corelane.tile
import corelane.tile.language as T
from fuzz.cases import Array, Case, indented, listed, read_box, write_box
from fuzz.choices import Choices

PLAIN = ("float32", "float32", "bfloat16")


def stored(values, dtype):
    """As a memory of this type holds them."""
    if dtype in GROUPS:
        return rounded(values, dtype).astype(np.float32)
    return np.asarray(values).astype(getattr(cl, dtype).numpy).astype(np.float32)


class FormatCase(Case):
    def check(self, **settings):
        modules = {"cl": cl, "T": T, "np": np, "ml_dtypes": ml_dtypes}
        names = self.scope(self.source, **modules, stored=stored, read_box=read_box, write_box=write_box)
        rng, sums = np.random.default_rng(0), names["SUMS"]
        # Sums of small integers are exact in any order.
        drawn = [rng.integers(-4, 5, a.shape) if sums else awkward(rng, a.shape) for a in self.arguments]
        wanted = [stored(values, array.dtype) for values, array in zip(drawn, self.arguments, strict=True)]
        given = [
            cl.Packed(values, a.dtype) if a.dtype in GROUPS else values.astype(getattr(cl, a.dtype).numpy)
            for values, a in zip(wanted, self.arguments, strict=True)
        ]
        names["model"](*wanted)
        if "GRID" in names:
            cl.kernel(names["kernel"], grid=names["GRID"], **settings)(*given)
        else:
            corelane.tile.compile(T.prim_func(names["kernel"]), **settings)(*given)
        for array, got, want in zip(self.arguments, given, wanted, strict=True):
            got = got.unpack() if array.dtype in GROUPS else got.astype(np.float32)
            if settings.get("target") in ("wormhole", "blackhole") and "_b'" in self.source:
                # The chip's packer has a rounding of its own, which may differ by a step each time.
                step = abs(want).max() * 2.0 ** (-1 if "4" in self.source.partition("\n")[0] else -5)
                next_step = 2.0**-3 * (array.dtype == "mxfp8")  # which may carry it over a coarser one
                np.testing.assert_allclose(got, want, next_step, step, err_msg=f"in `{array.name}`")
            else:
                np.testing.assert_array_equal(got, want, err_msg=f"in `{array.name}`")


class Writer:
    """Each block of `x` is worked on, perhaps beside one of `y`, and goes to the same block of `out`."""

    def __init__(self, draw):
        self.draw = draw
        self.x, self.y = draw.pick(*GROUPS), draw.pick(*PLAIN, *GROUPS)
        self.between, self.out = (draw.pick(*PLAIN, *PLAIN, self.x, *GROUPS) for _ in range(2))
        self.x = draw.pick(*PLAIN) if self.out in GROUPS and draw.chance(0.4) else self.x
        unit = max(GROUPS.get(dtype, 1) for dtype in (self.x, self.y, self.between, self.out))
        self.work = draw.pick("same", "scaled", "sum", "shifted", "left", "right", "transposed", "row", "rows")
        self.rows = draw.pick(1, 2, 5, 16, 32)
        self.columns = unit * draw.pick(1, 2, 3) if unit > 2 else draw.pick(2, 6, 32, 64)
        self.rows = self.columns if self.work == "right" and draw.chance(0.5) else self.rows
        self.counts = draw.between(1, 3), draw.between(1, 3)
        short = draw.pick(0, self.rows // 2), draw.pick(0, self.columns - unit)
        self.shape = (self.counts[0] * self.rows - short[0], self.counts[1] * self.columns - short[1])
        self.block = self.rows, self.columns
        self.other = (self.columns, self.columns) if self.work in ("left", "right", "transposed") else self.block
        if self.work == "right":
            self.other = (self.rows, self.rows) if self.rows % unit == 0 else self.other
            self.work = "right" if self.rows % unit == 0 else "left"
        self.start = draw.below(self.columns)

    def formula(self):
        """On blocks, in the explicit language and in NumPy alike."""
        return {
            **{
                "same": "a * 1.0" if "int" in self.x else "a",
                "scaled": "a * -0.5",
                "sum": "a * 1.0 + b",
                "left": "a @ b",
                "right": "b @ a",
            },
            **{"shifted": f"a * 1.0 - a[:, {self.start}:{self.start + 1}]", "transposed": "a @ b.T"},
            **{"row": f"b * 1.0 + a[{self.rows - 1}]", "rows": "b * 1.0 + a.sum(1, keepdims=True)"},
        }[self.work]

    def model(self, is_explicit):
        at = f"(i * {self.rows}, j * {self.columns})"
        block = [f"a, b = read_box(x, {at}, {self.block}, 0), y"]
        value = self.formula()
        if is_explicit and "@" in value and all("int" in dtype for dtype in (self.x, self.y, self.between)):
            value = f"({value}).astype(np.int32).astype(ml_dtypes.{self.between}).astype(int)"  # an integer wraps
        block += [f"write_box(out, {at}, stored(stored({value}, BETWEEN), OUT))"]
        return indented("def model(x, y, out):", indented(f"for i, j in np.ndindex{self.counts}:", block))

    def _route(self):
        """Declarations, and how the block `source` reaches `slot` on both cores."""
        load = "cl.copy(source, slot).wait()"
        halves = self.rows // 2 or self.rows
        routes = [([], [load]), ([], ["cl.shared_load(source, slot, 'row')"])]
        routes += [
            ([], [f"held = cl.empty({self.block}, X)", load.replace("slot", "held"), load.replace("source", "held")])
        ]
        first = [load, "pipe.send(slot, (0, 1)).wait()"]
        routes += [
            (
                ["pipe = cl.Pipe()"],
                [*indented("if me == 0:", first), *indented("else:", ["pipe.receive(slot, (0, 0)).wait()"])],
            )
        ]
        parts = [f"cl.copy(slot[{key}], slot[{key}], to=(0, 1)).wait()" for key in (f":{halves}", f"{halves}:")]
        first = [load, "ready.wait(1, reset=0)", *parts[: 1 + (halves < self.rows)], "there.set(1, to=(0, 1))"]
        second = ["ready.set(1, to=(0, 0))", "there.wait(1, reset=0)"]
        signals = ["ready, there = cl.Semaphore(), cl.Semaphore()"]
        return self.draw.pick(*routes, (signals, [*indented("if me == 0:", first), *indented("else:", second)]))

    def explicit(self):
        declared, route = self._route()
        depth, loop = self.draw.between(1, 3), f"for n in range({self.counts[0] * self.counts[1]}):"
        place = f"block(n // {self.counts[1]}, n % {self.counts[1]})"
        read = indented("with ys.reserve() as slot:", ["cl.copy(y, slot).wait()"])
        read += indented(loop, [f"source = x.{place}", *indented("with xs.reserve() as slot:", route)])
        work = [f"result.store(({self.formula()}).astype(BETWEEN){' * 1.0' * ('int' in self.between)})"]
        compute = indented(
            "with ys.wait() as b:", indented(loop, indented("with xs.wait() as a, outs.reserve() as result:", work))
        )
        store = indented("if n % 2 == me:", [f"cl.copy(result, out.{place}).wait()"])
        body = [
            f"xs, outs = cl.CircularBuffer({self.block}, X, {depth}), cl.CircularBuffer({self.block}, OUT)",
            f"ys, me = cl.CircularBuffer({self.other}, Y, 1), cl.core()[1]",
            *declared,
            *("@cl.datamovement", *indented("def read():", read)),
            *("@cl.compute", *indented("def compute():", compute)),
            *(
                "@cl.datamovement",
                *indented("def write():", indented(loop, indented("with outs.wait() as result:", store))),
            ),
        ]
        sized = ": cl.Tensor(('m', 'n'))" * self.draw.chance(0.3)
        return ["GRID = (1, 2)", *indented(f"def kernel(x{sized}, y, out{sized}):", body)]

    def tile(self):
        draw, (rows, columns) = self.draw, self.block
        corner, every = f"[p * {rows}, q * {columns}]", f"for i, j in T.Parallel{self.block}:"
        direct = self.work in ("same", "scaled", "sum") and draw.chance(0.5)
        a = f"T.float32(x[p * {rows} + i, q * {columns} + j])" if direct else "T.float32(a[i, j])"
        elementwise = {
            "same": a,
            "scaled": f"{a} * -0.5",
            "sum": f"{a} + b[i, j]",
            "shifted": f"{a} - a[i, {self.start}]",
        }
        elementwise |= {"row": f"T.float32(b[i, j]) + a[{rows - 1}, j]", "rows": "totals[i] + b[i, j]"}
        products = {"left": "a, b, c", "right": "b, a, c", "transposed": "a, b, c, transpose_B=True"}
        body = [f"a, b = T.alloc_shared({self.block}, X), T.alloc_shared({self.other}, Y)"]
        body += [f"c, d = T.alloc_fragment({self.block}, 'float32'), T.alloc_shared({self.block}, BETWEEN)"]
        body += [f"T.copy(x{corner}, a)"] * (not direct) + ["T.copy(y, b)"]
        body += [f"totals = T.alloc_fragment({rows}, 'float32')", "T.reduce_sum(a, totals)"] * (self.work == "rows")
        if self.work in products:
            body += [f"T.gemm({products[self.work]}, clear_accum=True)"]
        else:
            body += indented(every, [f"c[i, j] = {elementwise[self.work]}"])
        body += ["T.copy(c, d)", "T.copy(d, c)"]
        body += draw.pick(
            [f"T.copy(c, out{corner})"], indented(every, [f"out[p * {rows} + i, q * {columns} + j] = c[i, j]"])
        )
        sized = draw.pick(self.shape, self.shape, "(M, N)")
        parameters = [f"x: T.Tensor({sized}, X)", f"y: T.Tensor({self.other}, Y)", f"out: T.Tensor({sized}, OUT)"]
        launch = indented(f"with T.Kernel{self.counts} as (p, q):", body)
        return ["M, N = T.dynamic('M'), T.dynamic('N')", *indented(f"def kernel({listed(parameters)}):", launch)]


def _write(draw):
    writer = Writer(draw)
    lines = [f"X, Y, BETWEEN, OUT = {(writer.x, writer.y, writer.between, writer.out)}"]
    lines += [f"SUMS = {'@' in writer.formula() or writer.work == 'rows'}"]
    write = draw.pick(writer.explicit, writer.tile)
    lines += [*write(), *writer.model(write == writer.explicit)]
    arrays = (
        Array("x", writer.x, writer.shape),
        Array("y", writer.y, writer.other),
        Array("out", writer.out, writer.shape),
    )
    return "\n".join(lines) + "\n", arrays


def random_case(seed):
    return FormatCase.written(_write, Choices(seed))
