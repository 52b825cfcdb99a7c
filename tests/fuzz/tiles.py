"""Random tile programs, with random mappings and meshes.

Reads may be anywhere: shared between blocks, loop-invariant, overhanging, or steered by data. A block writes only its
own tile of each output, or adds atomically, so the order of blocks cannot matter.
"""

import numpy as np

import corelane.tile as T
from fuzz import tile_model
from fuzz.cases import Array, Case, indented, listed
from fuzz.choices import Choices, part

SIZES = (2, 1, 3, 4, 8, 16)


class TileCase(Case):
    def run(self, arguments, settings):
        names = self.scope(self.source, T=T)
        mesh = names["MESH"] if settings.get("target") in ("host", "interpreter") else None
        T.compile(names["kernel"], mapping=names["MAPPING"], mesh=mesh, **settings)(*arguments)

    def run_model(self, arguments):
        tile_model.run(lambda source, model: self.scope(source, T=model), self.source, arguments)


class ProgramWriter:
    def __init__(self, draw):
        self.draw, self.arrays, self.types, self.results = draw, [], [], []
        self.dtype, self.wide = draw.pick(*[("float32",) * 2] * 2, ("int32",) * 2, ("float16", "float32"))
        self.n, self.rank = draw.between(1, 4), draw.pick(2, 2, 2, 1, 3)

    def tensor(self, prefix, shape, dtype=None, like=None):
        draw, name, dtype = self.draw, f"{prefix}{len(self.arrays)}", dtype or self.dtype
        with draw.part():
            order = tuple(draw.shuffled(range(len(shape)))) if not like and draw.chance(0.15) else ()
            array = like._replace(name=name, same_as=like.name) if like else Array(name, dtype, tuple(shape), order)
            sizes = [f"T.dynamic('{name}_{n}')" if draw.chance(0.12) else size for n, size in enumerate(shape)]
        kind = f"T.Tensor(({listed(sizes)},), {dtype!r})"
        if array.order:
            view = array.make(np.random.default_rng(0))[1]
            kind = f"T.StridedTensor({array.shape}, {tuple(n // view.itemsize for n in view.strides)}, {dtype!r})"
        self.arrays.append(array)
        self.types.append(f"{name}: {kind}")
        return array

    def _mapping(self):
        draw, mapping = self.draw, {}
        with draw.part():
            if draw.chance(0.7):
                mapping["grid"] = draw.pick((1, 1), (2, 2), (1, 2), (2, 1), (2, 3), (3, 2))
            if draw.chance(0.3):
                axes = draw.shuffled(range(self.rank))
                cut = draw.between(0, self.rank)
                mapping |= {"rows": tuple(axes[:cut]), "columns": tuple(axes[cut:])}
            for name, options in [("order", ("rows", "columns")), *((n, (False, True)) for n in self.SWITCHES)]:
                if draw.chance(0.2):
                    mapping[name] = draw.pick(*options)
        return mapping

    SWITCHES = ("blocked", "share", "resident", "split", "forward", "exchange")

    def write(self):
        body = [line for number in self.draw.repeats(0.2, 2, least=1) for line in LaunchWriter(self, number).write()]
        mapping, mesh = self._mapping(), self.draw.pick(None, None, "n150")
        lines = [f"MAPPING, MESH, D, W = {mapping}, {mesh!r}, {self.dtype!r}, {self.wide!r}", "@T.prim_func"]
        lines += indented(f"def kernel({listed([*self.types, 'n: T.int32'])}):", body)
        return "\n".join(lines) + "\n", (*self.arrays, self.n)


class LaunchWriter:
    """Tiles `a` and `b`, and the vector `v`, are defined throughout. Other buffers are filled just before their use."""

    def __init__(self, program, number):
        self.program, self.draw, self.number = program, program.draw, number
        self.extents = [self.draw.between(1, 4) for _ in range(program.rank)]
        self.blocks = ["bx", "by", "bz"][: program.rank]
        self.shape = self.draw.pick(*SIZES), self.draw.pick(*SIZES)
        self.inputs, self.outputs, self.head, self.loops = list(program.results), [], [], []
        self.a, self.b = (self.buffer(self.shape, "W", "fragment") for _ in range(2))
        self.v, self._sums, self._table = self.buffer(self.shape[:1], "W", "fragment"), None, None
        self.s = f"s{number}"

    def buffer(self, shape, dtype, scope="shared"):
        name = f"{scope[0]}{self.number}{len(self.head)}"
        self.head.append(f"{name} = T.alloc_{scope}({shape}, {dtype})")
        return name

    @part
    def input(self, shape):
        draw = self.draw
        if self.inputs and draw.chance(0.5):
            return draw.pick(*self.inputs)
        sizes = [draw.between(1, 3) for _ in draw.repeats(0.25, 2)]
        sizes += [draw.pick(3, 2, 1, 4) * size + draw.pick(0, 0, 1, 1 - size) for size in shape]
        self.inputs.append(self.program.tensor("x", sizes))
        if draw.chance(0.15):
            self.head.append(f"T.annotate_safe_value({{{self.inputs[-1].name}: 3}})")
        return self.inputs[-1]

    @part
    def index(self):
        """A small integer that is not negative."""
        draw = self.draw
        p, q = (draw.pick(*self.loops[-1:] * 2, *self.blocks, *self.loops) for _ in range(2))
        form = draw.pick(*[p] * 6, "0", f"({p} + {q})", f"({p} // 2)", f"(({p} + {q}) % 3)", "(n - 1)", "table", "var")
        if form == "table":
            self._table = self._table or self.program.tensor("table", (4,), "int32")
            return f"({self._table.name}[{p}] % 3)"
        return f"{self.s}[0]" if form == "var" else form

    @part
    def tile(self, shape):
        """A tile of some input, as its corner or as slices."""
        draw, array = self.draw, self.input(shape)
        rank, sliced = len(array.shape), draw.chance(0.4)
        axes = sorted(draw.shuffled(range(rank))[:2]) if sliced else range(rank - 2, rank)
        extents, entries = dict(zip(axes, shape, strict=True)), []
        for axis in range(rank):
            size, index = extents.get(axis, 1), self.index()
            shift = draw.pick(0, 0, 0, 1, *[-1] * (index != "0" and not sliced))  # a literal -1 counts from the end
            start = f"{index} * {size} + {shift}" if shift else f"{index} * {size}"
            entries.append(f"{start}:{start} + {size}" if sliced and axis in extents else start)
        return f"{array.name}[{listed(entries)}]"

    @part
    def element(self):
        """An input's element, inside a loop over `i` and `j`."""
        draw, array, (rows, columns) = self.draw, self.input(self.shape), self.shape
        down, across = f"{self.index()} * {rows} + i", f"{self.index()} * {columns} + j"
        inner = draw.pick((down, across), (across, down), (self.index(), across), (down, "0"), ("i + j", "2 * j"))
        inner = draw.pick(inner, inner, (inner[0], f"{inner[1]} - 1 + i"), (f"({inner[0]}) // 2", inner[1]))
        return f"T.cast({array.name}[{listed([*(self.index() for _ in array.shape[2:]), *inner])}], W)"

    @part
    def value(self, target, depth=2):
        draw, other, columns = self.draw, self.b if target == self.a else self.a, self.shape[1]
        if depth == 0 or draw.chance(0.3):
            leaves = [f"{target}[i, j]", f"{other}[i, j]", f"{self.v}[i]", f"{other}[i, {columns - 1} - j]"]
            leaf = draw.pick(*leaves, "element", "element", "index")
            return (
                self.element() if leaf == "element" else f"T.cast({self.index()} - j, W)" if leaf == "index" else leaf
            )
        p, q = self.value(target, depth - 1), self.value(target, depth - 1)
        choice = f"T.if_then_else({draw.pick('i <= j', 'i + bx > 1', f'{other}[i, j] > 0')}, {p}, {q})"
        return draw.pick(f"({p} + {q})", f"({p} - {q})", f"T.max({p}, {q})", f"(T.abs({p}) - {q})", choice)

    def condition(self):
        return self.draw.pick("{} < 2", "{} % 2 == 0", "{} != bx", "{} + 1 >= n").format(self.index())

    def elements(self, *lines):
        return indented(f"for i, j in T.Parallel{self.shape}:", lines)

    @part
    def own_tile(self):
        """An output, and the corner of this block's tile in it."""
        draw = self.draw
        if self.outputs and draw.chance(0.7):
            return draw.pick(*self.outputs)
        extents = (1,) * draw.pick(0, 0, 1, 2) + self.shape
        counts, index = [1] * len(extents), ["0"] * len(extents)
        for name, count in draw.shuffled(zip(self.blocks, self.extents, strict=True)):
            axis, name = draw.below(len(extents)), draw.pick(name, name, f"({count - 1} - {name})")
            index[axis] = name if counts[axis] == 1 else f"({index[axis]} * {count} + {name})"
            counts[axis] *= count
        sizes = [n * size - draw.pick(0, 0, size // 2, -1) for n, size in zip(counts, extents, strict=True)]
        array = self.program.tensor("out", sizes, draw.pick(self.program.wide, self.program.dtype))
        self.outputs.append((array, [f"{at} * {size}" for at, size in zip(index, extents, strict=True)]))
        return self.outputs[-1]

    # Statements. Each works on `tile`, which is `a` or `b`.

    def load(self, tile):
        return [f"T.copy({self.tile(self.shape)}, {tile})"]

    def combine(self, tile):
        held = self.buffer(self.shape, "D")
        update = self.elements(f"{tile}[i, j] {self.draw.pick('+=', '-=')} T.cast({held}[i, j], W)")
        first = [f"T.copy({self.tile(self.shape)}, {held})"]
        again = indented(f"if {self.condition()}:", self.load(held)) if self.draw.chance(0.2) else []
        changed = self.elements(f"{held}[i, j] = T.abs({held}[i, j])") if self.draw.chance(0.15) else []
        return first + again + changed + update

    def gemm(self, tile):
        draw, (rows, columns), depth = self.draw, self.shape, self.draw.pick(*SIZES)
        flips, loads, names = [draw.chance(0.25) for _ in range(2)], [], []
        for shape, flip in zip([(rows, depth), (depth, columns)], flips, strict=True):
            names.append(self.buffer(shape := shape[::-1] if flip else shape, "D"))
            loads.append(f"T.copy({self.tile(shape)}, {names[-1]})")
        gemm = f"T.gemm({listed([*names, tile, *flips])}, clear_accum={draw.chance(0.2)})"
        if not draw.chance(0.3):
            return [*loads, gemm]
        return [loads[0], *self.loop(lambda: [f"T.copy({self.tile(shape)}, {names[1]})", gemm])]

    def elementwise(self, tile):
        store = [f"{tile}[i, j] = {self.value(tile)}"]
        return self.elements(*(indented("if (i + j + bx) % 3 != 0:", store) if self.draw.chance(0.2) else store))

    def reduce(self, tile):
        draw, other = self.draw, self.b if tile == self.a else self.a
        reduction = f"T.reduce_{draw.pick('sum', 'max', 'min')}({tile}, {self.v}, dim=1, clear={draw.chance(0.5)})"
        options = [[reduction], self.elements(f"{self.v}[i] += {tile}[i, j]"), [f"T.cumsum({tile}, {other}, dim=0)"]]
        options += [[f"T.transpose({tile}, {other})"]] * (self.shape[0] == self.shape[1])
        return draw.pick([reduction], *options)

    def count(self, tile):
        return [f"{self.s}[0] = ({self.s}[0] + {self.index()}) % 3"]

    def store(self, tile):
        array, corner = self.own_tile()
        if self.draw.chance(0.25):
            element = [*corner[:-2], f"{corner[-2]} + i", f"{corner[-1]} + j"]
            return self.elements(f"{array.name}[{listed(element)}] {self.draw.pick('=', '=', '+=')} {tile}[i, j]")
        return [f"T.copy({tile}, {array.name}[{listed(corner)}])"]

    def read_back(self, tile):
        array, corner = self.own_tile()
        if self.draw.chance(0.3):
            array = self.program.tensor("alias", array.shape, array.dtype, like=array)
        return [f"T.copy({array.name}[{listed(corner)}], {tile})"]

    def accumulate(self, tile):
        rows, columns = self.shape
        self._sums = self._sums or self.program.tensor("sums", (2 * rows - 1, 2 * columns), self.program.wide)
        name, start = self._sums.name, f"{self.index()} % 2 * {rows}"
        by_element = self.elements(f"T.atomic_add({name}[{start} + i, j // 2], {tile}[i, j])")
        return self.draw.pick([f"T.atomic_add({name}[{start}, 1], {tile})"], by_element)

    @part
    def loop(self, body):
        draw, name = self.draw, f"k{len(self.loops)}"
        count = draw.pick("2", "3", "n", f"{draw.pick(*self.blocks)} + 1", f"T.min({self.index()}, 3)")
        over = draw.pick(f"T.Pipelined({count}, num_stages={draw.between(1, 3)})", f"T.serial({count})")
        self.loops.append(name)
        lines = body()
        if draw.chance(0.15):
            at = draw.pick(0, len(lines))
            lines[at:at] = indented(f"if {self.condition()}:", [draw.pick("continue", "break")])
        self.loops.pop()
        return indented(f"for {name} in {over}:", lines)

    def statements(self, depth):
        draw, lines = self.draw, []
        simple = [self.load, self.combine, self.gemm, self.gemm, self.elementwise, self.elementwise, self.reduce]
        simple += [self.combine, self.count, self.store, self.read_back, self.accumulate]
        for _ in draw.repeats(0.5, 4, least=1):
            kind = draw.pick(*simple, *["loop"] * 3 * depth, *["if"] * depth)
            if kind == "loop":
                lines += self.loop(lambda: self.statements(depth - 1))
            elif kind == "if":
                test = draw.pick(self.condition(), self.condition(), f"{self.a}[0, 0] > 0")
                lines += indented(f"if {test}:", self.statements(depth - 1))
                lines += indented("else:", self.statements(depth - 1)) if draw.chance(0.4) else []
            else:
                lines += kind(draw.pick(self.a, self.a, self.b))
        return lines

    def write(self):
        a, b, v = self.a, self.b, self.v
        body = [f"{self.s} = T.alloc_var('int32')", f"T.fill({a}, 0)", f"T.fill({b}, 1)", f"T.fill({v}, 2)"]
        body += self.statements(2)
        body += self.elements(f"{a}[i, j] += {b}[i, j] - {v}[i]") + self.store(a)
        self.program.results += [array for array, _ in self.outputs if array.dtype == self.program.dtype]
        extents = ["n" if size == self.program.n and self.draw.chance(0.5) else size for size in self.extents]
        return indented(f"with T.Kernel({listed(extents)}) as ({listed(self.blocks)}):", self.head + body)


def _write(draw):
    return ProgramWriter(draw).write()


def random_case(seed):
    return TileCase.written(_write, Choices(seed))
