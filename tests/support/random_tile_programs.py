"""Random tile programs, meshes and mappings. Each block writes only its own elements, so any order gives one result."""

import random
from dataclasses import dataclass, replace

import pytest
from tile_kernels import BLOCKS, at, buffer, fill, kernel, load, loop, matmul, parallel, plus, put, store, tensor, var

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import float32, int32
from corelane.dataflow.machine.mesh import generic_mesh
from corelane.polyhedral.mapping.mapper import Mapper

SIDE = 4
TILE = SIDE, SIDE


def seeds(quick, total):
    """The first few for every run, and the rest for a slow one."""
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, total))]


def choose_at_random(rng, monkeypatch):
    """Make the search end with any of the candidates that it has costed, since other rates might favour that one."""
    ranked = Mapper._ranked
    monkeypatch.setattr(Mapper, "_ranked", lambda mapper: ranked(mapper) and [rng.choice(mapper.considered())])


def random_mesh(rng):
    mesh = generic_mesh((rng.randint(1, 4), rng.randint(1, 4)))
    kind = rng.choice(["generic", "linked", "linked", "cached"])
    return replace(mesh, name=kind, private_caches=kind == "generic", multicast=kind != "cached")


def random_mapping(rng, mesh, rank):
    axes = rng.sample(range(rank), rank)
    first, second = sorted(rng.randint(0, rank) for _ in range(2))
    places = rng.choice(
        [
            {},
            {"rows": axes[:first], "columns": axes[first:second]},
            {"rows": axes[:1], "columns": axes[1:]},
            {"columns": axes[:1]},
            {"rows": axes[first:], "columns": axes[first:]},
        ]
    )
    choices = {
        "grid": tuple(rng.randint(1, size) for size in mesh.grid),
        "order": rng.choice(["rows", "columns"]),
        "blocked": rng.random() < 0.6,
        "share": rng.random() < 0.8,
        "resident": rng.random() < 0.8,
    }
    return places | {name: value for name, value in choices.items() if rng.random() < 0.3}


@dataclass
class Case:
    tiled: object
    mesh: object
    mapping: dict
    scalars: dict
    regular: bool


class _Writer:
    """If `regular`, only copies touch tensors, and no data steers them."""

    def __init__(self, rng, regular):
        self.rng, self.regular = rng, regular
        sizes = [rng.choice([1, 2, 3, 4, 5, 6, 8]) for _ in range(rng.choice([1, 2, 2, 3]))]
        sizes = [min(size, 4) for size in sizes] if len(sizes) == 3 else sizes
        self.blocks = BLOCKS[: len(sizes)]
        self.scalars = {"n": rng.randint(0, sizes[0])} if rng.random() < 0.25 else {}
        self.extents = [ir.Var("n") if self.scalars else sizes[0], *sizes[1:]]
        self.inputs = [tensor(name, rng.randint(9, 30), rng.randint(9, 30)) for name in "XY"]
        self.table = tensor("table", 16, dtype=int32)
        self.out = tensor("out", *self.extents, 3 * SIDE - 1, SIDE + 2)
        self.copy = tensor("copy", *self.extents, 3 * SIDE - 1, SIDE + 2)
        self.buffers = [buffer(name, *TILE) for name in "abc"]
        self.picks = buffer("picks", 4, dtype=int32)
        self.counter = var("counter")

    def index(self, iterations):
        rng = self.rng
        block = rng.choice(self.blocks)
        forms = [
            block,
            block,
            ex.floordiv(block, 2),
            ex.mod(block, 2),
            ex.index(rng.randint(0, 2)),
            *iterations,
            *iterations,
        ]
        forms += [ex.add(block, iteration) for iteration in iterations[-1:]]
        if not self.regular and rng.random() < 0.3:
            computed = ex.cast(at(rng.choice(self.buffers), 1, 2), int32)
            forms = [at(self.table, block), at(self.picks, rng.randrange(4)), ex.mod(computed, 3), self.counter]
        return ex.index(rng.choice(forms))

    def place(self, iterations):
        return [ex.add(ex.mul(self.index(iterations), SIDE), self.rng.choice([0, 0, 0, -1, 2])) for _ in range(2)]

    def own(self, iterations):
        row = self.rng.choice([0, 1, 2, *iterations, *([] if self.regular else [self.index(iterations)])])
        return *self.blocks, ex.mul(row, SIDE), self.rng.choice([0, 0, 3])

    def condition(self, iterations):
        return self.rng.choice([ex.lt, ex.le, ex.eq])(self.index(iterations), self.index(iterations))

    def body(self, iterations, depth, in_loop):
        return [s for _ in range(self.rng.randint(1, 4)) for s in self.statement(iterations, depth, in_loop)]

    def statement(self, iterations, depth, in_loop):
        rng = self.rng
        kinds = ["load"] * 4 + ["store"] * 2 + ["map", "map", "matmul", "partial", "relay"]
        kinds += ["loop"] * 4 + ["branch"] if depth else []
        if not self.regular:
            kinds += ["reload", "gather", "scatter", "picks", "count", "atomic", "element"]
            kinds += ["while"] * bool(depth) + ["jump"] * 2 * in_loop
        a, b, c = rng.sample(self.buffers, 3)
        source, place, own = rng.choice(self.inputs), self.place(iterations), self.own(iterations)
        match rng.choice(kinds):
            case "load":
                return [load(source, place, a), fill(b, lambda *i: _bounded(plus(at(a, *i), at(b, *i))))]
            case "relay":
                first = load(source, place, a) if self.regular or rng.random() < 0.7 else load(self.out, own, a)
                return [
                    first,
                    store(a, rng.choice([self.out, self.copy]), own),
                    load(source, self.place(iterations), a),
                ]
            case "partial":
                half = ir.Region(a, (ex.index(rng.randint(0, 2)), ex.ZERO), (2, SIDE), (0, 1))
                pad = ex.const(rng.randint(0, 2), float32)
                return [ir.Copy(ir.Region(source, tuple(place), half.shape, (0, 1)), half, pad=pad)]
            case "store":
                return [store(a, self.out, own)]
            case "map":
                other = rng.choice([a, c])
                return [fill(a, lambda i, j: _bounded(ex.op("sub", at(other, i, j), at(b, j, i))))]
            case "matmul":
                return [matmul(a, b, c, rng.random() < 0.5), fill(a, lambda *i: _bounded(at(a, *i)))]
            case "loop":
                return [self.loop(iterations, depth)]
            case "branch":
                bodies = [tuple(self.body(iterations, depth - 1, in_loop)) for _ in range(rng.randint(1, 2))]
                return [ir.If(self.condition(iterations), *bodies)]
            case "reload":
                return [load(self.out, own, a)]
            case "gather":
                step = rng.choice([1, 1, -1, 3])

                def value(i, j):
                    row, column = ex.add(place[0], i), ex.add(place[1], ex.mul(j, step))
                    return plus(at(source, row, column), at(source, ex.add(row, 1), column))

                return [fill(a, value)]
            case "scatter":

                def update(i, j):
                    element = (*own[:-2], ex.add(own[-2], i), ex.add(own[-1], j))
                    write = put(self.out, element, _bounded(plus(at(a, j, i), at(self.out, *element))))
                    limit = rng.choice([None, None, 5, 3 * SIDE - 1])
                    return [write if limit is None else ir.If(ex.lt(element[-2], limit), (write,))]

                return [parallel(TILE, update)]
            case "picks":
                first = self.index(iterations)
                by_element = fill(self.picks, lambda i: at(self.table, ex.add(first, i)))
                return [rng.choice([load(self.table, [first], self.picks), by_element])]
            case "count":
                return [ir.Assign(self.counter, ex.mod(ex.add(self.counter, self.index(iterations)), 4))]
            case "atomic":
                return [ir.Atomic("add", self.out, tuple(map(ex.index, own)), at(a, 0, 1))]
            case "element":
                return [put(a, (0, 1), at(self.out, *own)), put(self.out, self.own(iterations), at(source, *place))][
                    rng.randint(0, 1) :
                ]
            case "while":
                left = var("left")
                body = (ir.Assign(left, ex.sub(left, 1)), *self.body(iterations, depth - 1, True))
                return [ir.Assign(left, ex.minimum(self.index(iterations), 3)), ir.While(ex.lt(0, left), body)]
        return [ir.If(self.condition(iterations), (rng.choice([ir.Break, ir.Continue])(),))]

    def loop(self, iterations, depth):
        rng, edge = self.rng, ex.minimum(self.index(iterations), 5)
        bounds = [(0, 2, 1), (0, 3, 1), (1, 5, 2), (2, -1, -1), (0, ex.add(edge, 1), 1), (0, edge, 1), (edge, 3, 1)]
        start, stop, step = rng.choice([*bounds, (ex.sub(edge, 1), ex.add(edge, 1), 1)])
        return loop(start, stop, lambda k: self.body([*iterations, k], depth - 1, True), rng.randint(0, 3), step)

    def program(self):
        body = [fill(each, lambda i, j: ex.cast(ex.sub(i, j), float32)) for each in self.buffers]
        body += [fill(self.picks, lambda i: ex.cast(i, int32)), *self.body([], 2, False)]
        body += [store(each, self.out, self.own([])) for each in self.rng.sample(self.buffers, self.rng.randint(1, 2))]
        return kernel((*self.inputs, self.table, self.out, self.copy), self.extents, body, map(ir.Var, self.scalars))


def _bounded(value):
    return ex.op("sub", ex.op("mod", value, ex.const(7, float32)), ex.const(3, float32))


def random_case(seed):
    rng = random.Random(seed)
    writer, mesh = _Writer(rng, regular=seed % 2 == 0), random_mesh(rng)
    return Case(writer.program(), mesh, random_mapping(rng, mesh, len(writer.blocks)), writer.scalars, writer.regular)
