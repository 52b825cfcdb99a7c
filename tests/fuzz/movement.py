"""Random explicit kernels whose interest is in how blocks travel.

A launch runs in rounds. In each, every stream brings blocks from a tensor to a ring by some route, the compute program
combines them, and a mover writes the result where no other core does. All programs take the streams in one order, so
a kernel is free of deadlocks and races by construction.
"""

import math

import corelane as cl
from fuzz import explicit_model
from fuzz.cases import Array, Case, indented, listed
from fuzz.choices import Choices, part

WIDENED = {"float32": "float32", "int32": "int32", "bfloat16": "float32", "float16": "float32", "int8": "int32"}
WIDENED |= {"float64": "float64", "int64": "int64", "int16": "int32"}
SIZES = (2, 1, 3, 4, 5, 8, 16, 17, 32, 33)


class MovementCase(Case):
    def run(self, arguments, settings):
        names = self.scope(self.source, cl=cl)
        cl.kernel(names["kernel"], grid=names["GRID"], **settings)(*arguments)

    def run_model(self, arguments):
        explicit_model.run(lambda model: self.scope(self.source, cl=model), arguments)


class KernelWriter:
    def __init__(self, draw):
        self.draw, self.arrays, self.dynamic, self.results = draw, [], set(), []
        self.grid = draw.pick((1, 1), (1, 2), (2, 1), (2, 2), (1, 3), (3, 2))
        self.dtype = draw.pick("float32", "float32", *WIDENED)
        self.wide, self.rounds = WIDENED[self.dtype], draw.between(1, 5)

    def tensor(self, prefix, shape, special=False, same_as=None):
        draw, name = self.draw, f"{prefix}{len(self.arrays)}"
        with draw.part():
            order = tuple(draw.shuffled(range(len(shape)))) if draw.chance(0.2) else ()
            steps = tuple(draw.pick(1, 2, -1, 3) for _ in shape) if draw.chance(0.15) else ()
            if draw.chance(0.2):
                self.dynamic.add(name)
        self.arrays.append(Array(name, self.dtype, tuple(shape), order, steps, special, same_as or ""))
        return self.arrays[-1]

    def write(self):
        body = ["row, column = cl.core()", f"me = row * {self.grid[1]} + column"]
        for number in self.draw.repeats(0.25, 3, least=1):
            body += ["cl.next_launch()"] * (number > 0) + LaunchWriter(self, number).write()
        sizes = {array.name: tuple(f"{array.name}_{n}" for n in range(len(array.shape))) for array in self.arrays}
        parameters = [f"{name}: cl.Tensor({sizes[name]})" if name in self.dynamic else name for name in sizes]
        lines = [f"GRID, D, W = {self.grid}, {self.dtype!r}, {self.wide!r}"]
        lines += indented(f"def kernel({listed([*parameters, 'n: cl.int32'])}):", body)
        return "\n".join(lines) + "\n", (*self.arrays, self.rounds)


class Source:
    """Blocks of one tensor, placed by the round `t` and by the core."""

    def __init__(self, launch, shape, finite):
        self.draw = draw = launch.draw
        kernel, self.shape = launch.kernel, shape
        floats = "float" in kernel.dtype and not finite
        earlier = [array for array in (launch.inputs if finite else launch.readable) if len(array.shape) >= len(shape)]
        if earlier and draw.chance(0.4):
            self.array = draw.pick(*earlier)
        else:
            leading = [draw.between(1, 3) for _ in draw.repeats(0.3, 4 - len(shape))]
            sizes = [draw.pick(2, 1, 3) * size + draw.pick(0, 0, 1, 1 - size, 3) for size in shape]
            sizes[0] *= not draw.chance(0.02)
            self.array = kernel.tensor("x", leading + sizes, floats and draw.chance(0.2))
            launch.readable.append(self.array)
            launch.inputs += [self.array] * (not self.array.special)
        self.pad = draw.pick("", "", ", pad=3", ", pad=-1", *[", pad=nan", ", pad=-inf"] * floats)

    @part
    def box(self, varying, iteration, shape=None):
        """`varying` names the core's coordinates that the position may depend on."""
        draw, shape, sizes = self.draw, shape or self.shape, self.array.shape
        form = draw.pick("block", "block", "at", "slice")
        axes = sorted(draw.shuffled(range(len(sizes)))[: len(shape)]) if form == "slice" else range(-len(shape), 0)
        extents, entries = {axis % len(sizes): size for axis, size in zip(axes, shape, strict=True)}, []
        for axis, size in enumerate(sizes):
            extent = extents.get(axis, 1)
            count = max(-(-size // extent), 1) + draw.chance(0.1)
            terms = [name for name in (iteration, *varying) if draw.chance(0.5)]
            index = f"({' + '.join(terms)}) % {count}" if terms else str(draw.below(count))
            if form != "block":
                index = f"{index} * {extent} + {draw.pick(0, 0, 1, *[-1, -extent] * (form == 'at'))}"
            entries.append(f"{index}:{index} + {extent}" if form == "slice" and axis in extents else index)
        return self.array.name + (f"[{listed(entries)}]" if form == "slice" else f".{form}({listed(entries)})")


def halves(draw, shape):
    """Two subscripts that together cover a block, each with its shape and offset."""
    axis = draw.pick(*[axis for axis, size in enumerate(shape) if size > 1])
    cut, before = draw.between(1, shape[axis] - 1), ":, " * axis
    parts = [(f"[{before}:{cut}]", 0, cut), (f"[{before}{cut}:]", cut, shape[axis] - cut)]
    return [
        (key, (*shape[:axis], size, *shape[axis + 1 :]), [start * (n == axis) for n in range(len(shape))])
        for key, start, size in draw.shuffled(parts)
    ]


class Stream:
    """One ring, the route by which it is filled, and the way in which the compute program holds its slots."""

    def __init__(self, launch, shape, finite=False):
        self.launch, self.draw, self.shape, self.finite = launch, launch.draw, shape, finite
        draw, (self.rows, self.columns) = launch.draw, launch.kernel.grid
        self.holding = draw.pick("one", "one", "one", "two", "window", "resident")
        self.ring = launch.ring(shape, 2 if self.holding in ("two", "window") else 1)
        self.mover = draw.below(2)
        with draw.part():
            self.source = Source(launch, shape, finite)
        routes = [self.load, self.load, self.load, self.shared, self.shared, self.either, self.patched, self.buffered]
        routes += [self.relayed, self.shifted, self.broadcast, self.multicast, *[self.parts] * (math.prod(shape) > 1)]
        self.route, self.slots = draw.pick(*routes), [f"{self.ring}_{letter}" for letter in "ab"]
        self.slots = self.slots[: 2 if self.holding in ("two", "window") else 1]
        self._other = []  # what the other mover does meanwhile
        self._produce()

    def _produce(self):
        ring, launch = self.ring, self.launch

        def one(iteration):
            return indented(f"with {ring}.reserve() as slot:", self.route("slot", iteration))

        def emit(phase, lines):
            launch.movers[self.mover][phase] += lines
            launch.movers[1 - self.mover][phase] += self._other
            self._other = []

        if self.holding in ("window", "resident"):
            emit("before", one("2"))
        if self.holding == "two" and self.route != self.shared and self.draw.chance(0.5):
            fills = [*self.route("second", "t + 1"), *self.route("first", "t")]
            emit("round", [f"first, second = {ring}.reserve(), {ring}.reserve()", *fills, *[f"{ring}.push()"] * 2])
        elif self.holding != "resident":
            emit("round", one("t") + (one("t + 1") if self.holding == "two" else []))

    def consume(self):
        """The compute program's lines, by phase."""
        wait, pop, first, last = f"{self.ring}.wait()", f"{self.ring}.pop()", self.slots[0], self.slots[-1]
        if self.holding == "resident":
            return {"before": [f"{first} = {wait}"], "after": [pop]}
        if self.holding == "window":
            ends = {"before": [f"{first} = {wait}"], "after": [pop]}
            return {"take": [f"{last} = {wait}"], "release": [pop, f"{first} = {last}"], **ends}
        return {"take": [f"{slot} = {wait}" for slot in self.slots], "release": [pop] * len(self.slots)}

    # Routes. Each gives the lines that fill a reserved slot.

    def load(self, slot, iteration, source=None, varying=("row", "column"), shape=None):
        source = source or self.source
        return [f"cl.copy({source.box(varying, iteration, shape)}, {slot}{source.pad}).wait()"]

    def parts(self, slot, iteration):
        (a, a_shape, _), (b, b_shape, _) = halves(self.draw, self.shape)
        first = self.load(slot + a, iteration, shape=a_shape)[0].removesuffix(".wait()")
        return [f"started = {first}", *self.load(slot + b, iteration, shape=b_shape), "started.wait()"]

    def shared(self, slot, iteration):
        across = self.draw.pick("row", "column", "all")
        box = self.source.box([across] * (across != "all"), iteration)
        return [f"cl.shared_load({box}, {slot}, {across!r}{self.source.pad})"]

    def either(self, slot, iteration):
        other = Source(self.launch, self.shape, self.finite) if self.draw.chance(0.5) else None
        return [
            *indented(f"if ({iteration} + me) % 2 == 0:", self.load(slot, iteration)),
            *indented("else:", self.load(slot, iteration, other)),
        ]

    def patched(self, slot, iteration):
        cell = listed(f"({iteration} + me) % {size}" for size in self.shape)
        element = listed(self.draw.pick(iteration, "0", "me") for _ in self.source.array.shape)
        value = self.draw.pick("5", f"{self.source.array.name}.get({element})")
        return [*self.load(slot, iteration), f"{slot}[{cell}] = {value}"]

    def _scratch(self, iteration, varying=("row", "column")):
        name = self.launch.name("held")
        return name, [f"{name} = cl.empty({self.shape}, D)", *self.load(name, iteration, varying=varying)]

    def buffered(self, slot, iteration):
        name, lines = self._scratch(iteration)
        return [*lines, f"cl.copy({name}, {slot}).wait()"]

    @part
    def _staged(self, iteration, use):
        """Lines that use a loaded block, which the other mover may have put in a ring."""
        if self.draw.chance(0.3):
            name, lines = self._scratch(iteration)
            return lines + use(name)
        ring = self.launch.ring(self.shape, 1)
        self._other += indented(f"with {ring}.reserve() as staged:", self.load("staged", iteration))
        return indented(f"with {ring}.wait() as staged:", use("staged"))

    def relayed(self, slot, iteration):
        return self._staged(iteration, lambda block: [f"cl.copy({block}, {slot}).wait()"])

    def shifted(self, slot, iteration):
        """Every core passes a block on round a torus."""
        draw, pipe = self.draw, self.launch.declare("pipe", "cl.Pipe()")
        down, right = draw.below(2), 1 - draw.below(2)
        to, sender = (f"((row {s} {down}) % {self.rows}, (column {s} {right}) % {self.columns})" for s in "+-")
        keys = [key for key, *_ in halves(draw, self.shape)] if math.prod(self.shape) > 1 and draw.chance(0.3) else [""]

        def use(block):
            lines = []
            for key in keys:
                starts = [f"sent = {pipe}.send({block}{key}, {to})", f"got = {pipe}.receive({slot}{key}, {sender})"]
                lines += [*draw.shuffled(starts), *draw.shuffled(["sent.wait()", "got.wait()"])]
            return lines

        return self._staged(iteration, use)

    def _line(self):
        """A test for the first core of a row or column, that core, the others, and their number."""
        if self.draw.chance(0.5):
            return "row == 0", "(0, column)", f"(range(1, {self.rows}), column)", self.rows - 1
        return "column == 0", "(row, 0)", f"(row, range(1, {self.columns}))", self.columns - 1

    def broadcast(self, slot, iteration):
        (leads, first, others, _), pipe = self._line(), self.launch.declare("pipe", "cl.Pipe()")
        return [
            *indented(f"if {leads}:", [*self.load(slot, iteration), f"{pipe}.send({slot}, {others}).wait()"]),
            *indented("else:", [f"{pipe}.receive({slot}, {first}).wait()"]),
        ]

    def multicast(self, slot, iteration):
        leads, first, others, count = self._line()
        if not count:
            return self.load(slot, iteration)
        ready, arrived = (self.launch.declare(name, "cl.Semaphore()") for name in ("ready", "arrived"))
        split = math.prod(self.shape) > 1 and self.draw.chance(0.3)
        keys = [key for key, *_ in halves(self.draw, self.shape)] if split else [""]
        send = [*self.load(slot, iteration), f"{ready}.wait({count}, reset=0)"]
        send += [f"cl.copy({slot}{key}, {slot}{key}, to={others}).wait()" for key in keys]
        send += [f"{arrived}.{self.draw.pick('set', 'increment')}(1, to={others})"]
        receive = [f"{ready}.increment(to={first})", f"{arrived}.wait(1, reset=0)"]
        return [*indented(f"if {leads}:", send), *indented("else:", receive)]


class LaunchWriter:
    def __init__(self, kernel, number):
        self.kernel, self.draw, self.number = kernel, kernel.draw, number
        self.declarations, self.streams, self._names = [], [], 0
        self.inputs, self.readable = [], list(kernel.results)  # the first are finite and small
        self.movers = [{"before": [], "round": []} for _ in range(2)]
        self.shape = tuple(self.draw.pick(*SIZES) for _ in range(self.draw.pick(2, 2, 2, 2, 1)))
        self.shape = (self.draw.between(1, 3),) * self.draw.chance(0.12) + self.shape
        self.loop = f"for t in range({self.draw.pick(kernel.rounds, 'n')}):"

    def name(self, stem):
        self._names += 1
        return f"{stem}{self.number}{self._names}"

    def declare(self, stem, value):
        self.declarations.append(f"{(name := self.name(stem))} = {value}")
        return name

    def ring(self, shape, held):
        return self.declare("ring", f"cl.CircularBuffer({shape}, D, {held + self.draw.below(3)})")

    def _stream(self, shape, finite=False):
        with self.draw.part():
            self.streams.append(Stream(self, shape, finite))
        return self.streams[-1].slots

    def _widened(self, block):
        return block if self.kernel.dtype == self.kernel.wide else f"{block}.astype(W)"

    def _operand(self, shape):
        if self.draw.chance(0.3):
            return [f"{slot}.T" for slot in self._stream(shape[::-1], finite=True)]
        return self._stream(shape, finite=True)

    @part
    def terms(self):
        """Expressions of the block's shape and type W, over new streams."""
        draw, shape = self.draw, self.shape
        form = draw.pick("whole", "whole", "part", *["product", "product", "transposed"] * (len(shape) == 2))
        if form == "product":
            depth = draw.pick(*SIZES, shape[1])
            left, right = self._operand((shape[0], depth)), self._operand((depth, shape[1]))
            also = [self._widened(left[0])] if depth == shape[1] and draw.chance(0.3) else []
            return [f"({a} @ {b})" for a, b in zip(left * 2, right[::-1] * len(left), strict=False)] + also
        if form == "part":
            spare = [draw.below(3) for _ in shape]
            starts = [draw.pick(extra, 0, f"t % {extra + 1}") for extra in spare]
            key = listed(f"{start}:{start} + {size}" for start, size in zip(starts, shape, strict=True))
            larger = tuple(size + extra for size, extra in zip(shape, spare, strict=True))
            return [self._widened(f"{slot}[{key}]") for slot in self._stream(larger)]
        if form == "transposed":
            return [self._widened(f"{slot}.T") for slot in self._stream(shape[::-1])]
        return [self._widened(slot) for slot in self._stream(shape)]

    @part
    def _formula(self, values):
        a, b = self.draw.pick(*values), self.draw.pick(*values)
        return self.draw.pick(f"{a} + {b}", f"{a} - {b}", f"{a} * 2", f"{a} + 0", f"cl.maximum({a}, {b})")

    def _half(self):
        return halves(self.draw, self.shape)[0][0] if math.prod(self.shape) > 1 else "[...]"

    @part
    def _work(self, terms, values):
        """Statements that make and change temporaries. They add what they make to `values`."""
        draw, lines = self.draw, []
        for _ in draw.repeats(0.6, 5):
            kind, changed = draw.pick("new", "new", "add", "part", "store", "guarded", "slot"), draw.pick(*values)
            value, key = self._formula([*values, *terms]), self._half()
            own = [stream.slots[0] for stream in self.streams if stream.shape == self.shape and not stream.finite]
            if kind == "new":
                values.append(self.name("value"))
                lines.append(f"{values[-1]} = {value}")
            elif kind == "slot" and own and terms:
                lines.append(f"{draw.pick(*own)}.store({value})")
            elif kind == "part":
                lines.append(f"{changed}{key} = ({value}){key}")
            elif kind == "store":
                lines.append(f"{changed}.store({value})")
            else:
                update = f"{changed} += {draw.pick(*terms, *values)}"
                lines += indented("if t % 2 == 0:", [update]) if kind == "guarded" else [update]
        return lines

    @part
    def compute(self, terms, results):
        draw, phases = self.draw, {"before": [], "take": [], "release": [], "after": []}
        for stream in self.streams:
            for phase, lines in stream.consume().items():
                phases[phase] += lines
        values, work = ["total"], []
        reserve, early = [f"result = {results}.reserve()"], draw.chance(0.3)
        if draw.chance(0.3):
            work = [f"result.store({' + '.join(terms)})"]
            iteration = [*phases["take"], *reserve, *work, f"{results}.push()", *phases["release"]]
        else:
            work = [draw.pick("total = {} + 0", "total += {}").format(terms[0])]
            work += [f"total += {term}" for term in terms[1:]] + self._work(terms, values)
            later = self._work([], values)
            stores = [f"result.store({draw.pick('total', *values, self._formula(values))})"]
            for _ in draw.repeats(0.2, 2):
                key = self._half()
                stores.append(draw.pick(f"result{key} = total{key}", "result.store(result.astype(W) + total)"))
            iteration = [*reserve * early, *phases["take"], *work, *phases["release"], *later, *reserve * (not early)]
            iteration += [*stores, f"{results}.push()"]
        start = [f"total = cl.zeros({self.shape}, W)", *phases["before"]]
        return [*start, *indented(self.loop, iteration), *phases["after"]]

    @part
    def _output(self):
        """A tensor with a block for each round of each core, and the index of the block."""
        draw, shape, kernel = self.draw, self.shape, self.kernel
        cores, rounds = math.prod(kernel.grid), kernel.rounds
        rank = len(shape) + sum(1 for _ in draw.repeats(0.3, 4 - len(shape)))
        iteration, iterations = draw.pick(("t", rounds), (f"({rounds - 1} - t)", rounds), ("t // 2", -(-rounds // 2)))
        counts, index = [1] * rank, ["0"] * rank
        for name, count in draw.shuffled([("me", cores), (iteration, iterations)]):
            axis = draw.below(rank)
            index[axis] = name if counts[axis] == 1 else f"({index[axis]} * {count} + {name})"
            counts[axis] *= count
        extents = (1,) * (rank - len(shape)) + shape
        sizes = [n * size - draw.pick(0, 0, size // 2, size - 1, -1) for n, size in zip(counts, extents, strict=True)]
        return kernel.tensor("out", sizes), index, extents, "//" not in iteration

    def _in_place(self, out, index):
        """A term that is the block's old contents, read under the output's own name or another."""
        kernel, ring = self.kernel, self.ring(self.shape, 1)
        name = kernel.tensor("alias", out.shape, same_as=out.name).name if self.draw.chance(0.5) else out.name
        load = f"cl.copy({name}.block({listed(index)}), slot).wait()"
        return ring, indented(f"with {ring}.reserve() as slot:", [load])

    @part
    def _write(self, ring, out, index, extents, shift):
        draw = self.draw
        form = draw.pick("whole", "whole", "whole", "some", *["halves"] * (math.prod(self.shape) > 1))
        copies = []
        for key, _, offsets in halves(draw, self.shape) if form == "halves" else [("", self.shape, [0])]:
            offsets = [0] * (len(extents) - len(offsets)) + offsets
            origin = (f"{i} * {size} + {at - shift}" for i, size, at in zip(index, extents, offsets, strict=True))
            place = f"at({listed(origin)})" if shift or key else f"block({listed(index)})"
            copies.append(f"cl.copy(done{key}, {out.name}.{place}).wait()")
        body = indented("if (t + me) % 3 != 1:", copies) if form == "some" else copies
        return indented(f"with {ring}.wait() as done:", body)

    def write(self):
        draw = self.draw
        terms = [term for _ in draw.repeats(0.4, 3, least=1) for term in self.terms()]
        (out, index, extents, once), writer = self._output(), draw.pick(1, 0)
        shift, results = 0, self.ring(self.shape, 1)
        if draw.chance(0.2):
            ring, lines = self._in_place(out, index)
            # Where a block is written twice, only the writer knows when the first write is over.
            self.movers[draw.below(2) if once else writer]["round"] += lines
            self.streams.append(Old(ring))
            terms.append(self._widened("old"))
        else:
            shift = draw.pick(0, 0, 0, 1)
        self.movers[writer]["round"] += self._write(results, out, index, extents, shift)
        self.kernel.results.append(out)
        programs = ["@cl.compute", *indented("def compute():", self.compute(terms, results))]
        for number, mover in enumerate(self.movers):
            if mover["before"] or mover["round"]:
                body = mover["before"] + (indented(self.loop, mover["round"]) if mover["round"] else [])
                programs += ["@cl.datamovement", *indented(f"def mover{number}():", body)]
        return self.declarations + programs


class Old:
    """The stream of an output's old blocks."""

    shape = None

    def __init__(self, ring):
        self.ring = ring

    def consume(self):
        return {"take": [f"old = {self.ring}.wait()"], "release": [f"{self.ring}.pop()"]}


def _write(draw):
    return KernelWriter(draw).write()


def random_case(seed):
    return MovementCase.written(_write, Choices(seed))
