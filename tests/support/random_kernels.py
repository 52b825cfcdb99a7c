"""Seeded random kernels in the explicit language, each with the answer that plain NumPy gives.

A case is one function, `body`, over three blocks and two run-time integers. It runs as a kernel's compute program, and
also as ordinary Python on NumPy arrays, so the front end and its passes are tested too. Integer cases are exact.
Float cases use only continuous operations and keep their values small, so that a fixed tolerance holds.
"""

import linecache
import random
from dataclasses import dataclass, replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np

import corelane as cl

INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32")
FLOATS = ("float32", "float32", "float64", "float16", "bfloat16")
TOLERANCE = {"float64": 1e-9, "float32": 2e-4, "float16": 2e-3, "bfloat16": 1.6e-2}
SIZES = (1, 2, 3, 7, 8, 16, 17, 32, 33, 40)


def numpy_type(name):
    return np.dtype(getattr(ml_dtypes, name, name))


NUMPY = SimpleNamespace(
    where=np.where,
    maximum=np.maximum,
    minimum=np.minimum,
    math=SimpleNamespace(
        **{name: getattr(np, name) for name in ("exp", "tanh", "sin", "cos", "atan", "sqrt", "log1p", "asinh")},
        sigmoid=lambda x: 1 / (1 + np.exp(-x)),
        relu=lambda x: np.maximum(x, 0),
    ),
    iota=lambda shape, axis: np.indices(shape, np.int32)[axis],
    full=lambda shape, value, dtype: np.full(shape, value, dtype),
    parallel=lambda *shape: np.ndindex(*shape),
)


class Writer:
    """Writes the body. Blocks `a`, `b` and `c` always have the block's shape and the type `T`."""

    def __init__(self, rng, shape, exact):
        self.rng, self.shape, self.exact = rng, shape, exact

    def name(self):
        return self.rng.choice("abc")

    def scalar(self, depth=1):
        pick = self.rng.choice
        if depth == 0 or self.rng.random() < 0.4:
            return pick(["n", "m", "s", str(self.rng.randrange(5))])
        left, right = self.scalar(depth - 1), self.scalar(depth - 1)
        return pick([f"({left} + {right})", f"({left} - {right})", f"({left} // 2)", f"min({left}, {right})"])

    def condition(self):
        simple = f"{self.scalar()} {self.rng.choice(['<', '>=', '==', '!='])} {self.scalar()}"
        return simple if self.rng.random() < 0.7 else f"{simple} {self.rng.choice(['and', 'or'])} not m > 1"

    def block(self, depth):
        """An expression of the full shape."""
        if depth == 0:
            return self.rng.choice("abcxyz")
        rng, (rows, columns) = self.rng, self.shape
        p, q, r = (self.block(rng.randrange(depth)) for _ in range(3))
        p, q, r = (f"{each}.astype(T)" if each in "xyz" else each for each in (p, q, r))
        axis, small = rng.randrange(2), rng.randrange(1, 5)
        forms = [
            f"({p} + {q})",
            f"({p} - {q})",
            f"cl.maximum({p}, {q})",
            f"cl.minimum({p}, {small})",
            f"abs({p})",
            f"cl.where(x > y, {p}, {q})",
            f"cl.where(cl.iota(S, {axis}) < {self.scalar()}, {p}, {q})",
            f"({p} - {q}.max(axis={axis}, keepdims=True))",
            f"({p} + {q}.min())",
            f"({p} + {q}[{rng.randrange(rows)}])",
            f"({p} + {q}[:, {self.scalar()} % {columns}][:, None])",
            f"({p} - {q}[{self.scalar()} % {rows}, -1])",
            f"{p}.T.reshape(S)",
            f"({p} if {self.condition()} else {q})",
        ]
        if self.exact:
            forms += [
                f"({p} * {q})",
                f"({p} // {q})",
                f"({p} % {q})",
                f"({p} // {small})",
                f"({p} ^ ({q} >> {small}))",
                f"(~{p} | {q} << {small})",
                f"cl.where({p} <= {q}, {r}, {small})",
                f"({p} + {q}.sum(axis={axis}, keepdims=True).astype(T))",
                f"{p}.cumsum(axis={axis}).astype(T)",
                f"(({p} @ {q}.T).astype(T) @ {r}).astype(T)",
                f"({p} + cl.iota(S, {axis}).astype(T))",
            ]
        else:
            forms += [
                f"({p} * cl.math.tanh({q}))",
                f"({p} / (1 + {q} * {q}))",
                f"cl.math.{rng.choice(['sin', 'cos', 'atan', 'asinh', 'sigmoid', 'relu'])}({p})",
                f"cl.math.{rng.choice(['sqrt', 'log1p'])}(abs({p}) + 1)",
                f"cl.math.exp(-abs({p}))",
                f"({p} + {q}.mean(axis={axis}, keepdims=True))",
                f"({p}.cumsum(axis={axis}) / {self.shape[axis]})",
                f"({p} + (cl.math.tanh({q}) @ cl.math.sin({r}).T / {rows * columns}) @ {q})",
            ]
        return rng.choice(forms)

    def value(self, depth=2):
        """A block that is new, so that NumPy and the kernel agree about what aliases what."""
        text = f"{self.block(depth)}.astype(T)"
        return f"{text} + 0" if self.exact else f"cl.math.tanh({text}) * 1.5"

    def statements(self, depth, in_loop=False):
        return [line for _ in range(self.rng.randrange(1, 4)) for line in self.statement(depth, in_loop)]

    def nested(self, head, depth, in_loop):
        return [head, *("    " + line for line in self.statements(depth - 1, in_loop))]

    def statement(self, depth, in_loop):
        rng, (rows, columns), name = self.rng, self.shape, self.name()
        kind = rng.choice(
            ["set"] * 3 + ["update", "part", "swap", "scalar", "elements"] + ["if", "for", "while"] * (depth > 0)
        )
        if in_loop and rng.random() < 0.15:
            return [f"if {self.condition()}:", "    " + rng.choice(["break", "continue"])]
        if kind == "update":
            return [f"{name} {rng.choice(['+=', '-='])} {self.value(1)}"]
        if kind == "part":
            width = rng.randrange(1, columns + 1)
            return [f"{name}[:, :{width}] = {self.name()}[:, {columns - width}:]"]
        if kind == "swap":
            return [rng.choice(["a, b = b, a", "a, b, c = b, c, a"])]
        if kind == "scalar":
            return [f"s = {self.scalar(2)} % 7"]
        if kind == "elements":
            source = rng.choice([other for other in "abc" if other != name])
            return [
                "for i, j in cl.parallel(*S):",
                f"    if (i + j + {self.scalar()}) % 3 == 0 and j > 0:",
                f"        {name}[i, j] = {source}[(i + s) % {rows}, j - 1]",
                f"    elif i < {self.scalar()}:",
                f"        {name}[i, j] = {source}[i, {columns - 1} - j]",
            ]
        if kind == "if":
            lines = self.nested(f"if {self.condition()}:", depth, in_loop)
            return lines + (self.nested("else:", depth, in_loop) if rng.random() < 0.5 else [])
        if kind == "for":
            return self.nested(f"for _ in range({rng.choice(['2', 'm', 'm, 0, -1', '0, n, 3'])}):", depth, True)
        if kind == "while":
            head, *rest = self.nested(f"while t{depth} < m:", depth, True)
            return [f"t{depth} = 0", head, f"    t{depth} += 1", *rest]
        return [f"{name} = {self.value()}"]


@dataclass(frozen=True)
class Case:
    seed: int
    dtype: str
    block: tuple[int, int]
    shape: tuple[int, int]
    grid: tuple[int, int]
    lines: tuple[str, ...]

    @property
    def source(self):
        start = ["a, b, c, s = x.astype(T) + 0, y.astype(T) + 0, z.astype(T) + 0, 1"]
        return "\n    ".join(["def body(x, y, z, n, m):", *start, *self.lines, "return a + b - c"]) + "\n"

    def function(self, language):
        file = f"<random kernel {self.seed} {hash(self.lines)}>"
        linecache.cache[file] = (len(self.source), None, self.source.splitlines(keepends=True), file)
        wide = "float32" if self.dtype in ("float16", "bfloat16") else self.dtype
        scope = {"cl": language, "S": self.block, "T": wide, "__name__": "random_kernel"}
        exec(compile(self.source, file, "exec"), scope)
        return scope["body"]

    def arguments(self):
        """Three inputs, one of them transposed and one strided; then the two integers."""
        rng, (rows, columns) = np.random.default_rng(self.seed), self.shape
        shapes = [(rows, columns), (columns, rows), (rows, 2 * columns)]
        x, y, z = (
            (rng.integers(-100, 100, shape) if self.dtype in INTEGERS else rng.uniform(-1, 1, shape)).astype(
                numpy_type(self.dtype)
            )
            for shape in shapes
        )
        return x, y.T, z[:, ::2], int(rng.integers(0, 8)), int(rng.integers(0, 4))

    def expected(self):
        *inputs, n, m = self.arguments()
        body, (height, width) = self.function(NUMPY), self.block
        padded = [
            np.pad(x, [(0, -size % step) for size, step in zip(self.shape, self.block, strict=True)]) for x in inputs
        ]
        result = np.zeros_like(padded[0])
        with np.errstate(all="ignore"):
            for i in range(0, self.shape[0], height):
                for j in range(0, self.shape[1], width):
                    window = np.s_[i : i + height, j : j + width]
                    result[window] = body(*(x[window] for x in padded), n, m)
        return result[: self.shape[0], : self.shape[1]]

    def kernel(self, **settings):
        body, block = self.function(cl), self.block

        @cl.kernel(grid=self.grid, **settings)
        def random_kernel(x, y, z, out, n: cl.int64, m: cl.int64):
            xs, ys, zs, results = (cl.CircularBuffer(block, x.dtype) for _ in range(4))
            blocks = cl.distribute(out, block)

            @cl.datamovement
            def read():
                for i, j in blocks:
                    for tensor, ring in ((x, xs), (y, ys), (z, zs)):
                        with ring.reserve() as slot:
                            cl.copy(tensor.block(i, j), slot).wait()

            @cl.compute
            def compute():
                for _ in blocks:
                    with xs.wait() as p, ys.wait() as q, zs.wait() as r, results.reserve() as result:
                        result.store(body(p, q, r, n, m))

            @cl.datamovement
            def write():
                for i, j in blocks:
                    with results.wait() as result:
                        cl.copy(result, out.block(i, j)).wait()

        return random_kernel

    def check(self, **settings):
        """Run on a target, given as `@kernel`'s settings, and compare with NumPy."""
        *inputs, n, m = self.arguments()
        expected = self.expected()
        out = (~expected if self.dtype in INTEGERS else np.full_like(expected, np.nan)).copy()
        self.kernel(**settings)(*inputs, out, n, m)
        if self.dtype in INTEGERS:
            np.testing.assert_array_equal(out, expected, err_msg=self.source)
        else:
            limit, (got, want) = TOLERANCE[self.dtype], (x.astype(np.float64) for x in (out, expected))
            np.testing.assert_allclose(got, want, rtol=limit, atol=limit, equal_nan=False, err_msg=self.source)

    def spelled(self):
        """Python that makes this case again, as `case`."""
        lines = "".join(f"    {line!r},\n" for line in self.lines)
        fields = ", ".join(map(repr, (self.seed, self.dtype, self.block, self.shape, self.grid)))
        return f"from random_kernels import Case\n\ncase = Case({fields}, (\n{lines}))"

    def simpler(self):
        """Cases with one statement, or one dimension of the problem, taken away."""
        indent = [len(line) - len(line.lstrip()) for line in self.lines]
        for start in range(len(self.lines)):
            end = next((n for n in range(start + 1, len(indent)) if indent[n] <= indent[start]), len(indent))
            yield replace(self, lines=self.lines[:start] + self.lines[end:])
        if (self.grid, self.shape) != ((1, 1), self.block):
            yield replace(self, grid=(1, 1), shape=self.block)


def random_case(seed):
    rng = random.Random(seed)
    dtype = rng.choice(INTEGERS if rng.random() < 0.5 else FLOATS)
    block = (rng.choice(SIZES), rng.choice(SIZES))
    shape = tuple(rng.randrange(1, 2 * size + 2) for size in block)
    writer = Writer(rng, block, dtype in INTEGERS)
    lines = (*writer.statements(2), *writer.statements(1))
    return Case(seed, dtype, block, shape, (rng.randrange(1, 3), rng.randrange(1, 4)), lines)
