"""The random programs of `interleavings`, under loops and branches that loaded values steer.

For the search, a program is written out for each of several sets of data, by plain Python. In a mutant, one thread
comes by one of its values in another way than the rest.
"""

import random
from collections import Counter
from dataclasses import dataclass, replace
from itertools import chain, count
from types import SimpleNamespace

from handmade import COLUMN, box, cores, kernel, tensor
from interleavings import ELEMENTS, RINGS, SEMAPHORES, Program, Search, Translation

from corelane.dataflow import ir
from corelane.dataflow.checker.proof import check
from corelane.dataflow.errors import NOWHERE
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import float32, int32, uint8

UNIT, CELLS = 128, 4  # a count is a cell's value over the unit, so that a narrowing cast changes small counts
SLIPS = ("off by one", "another element", "another tensor", "a written tensor", "changed after", "narrowed")
CONTROL = RINGS  # the ring that passes values on
WRITTEN = "tensor", ELEMENTS


@dataclass(frozen=True)
class Source:
    """How a thread comes by a value."""

    cell: int
    moving: bool  # the counter of the loop around is added to the cell's index
    route: str  # "load"; "store" or "copy", through a ring from the core's first thread; "pipe", from core 0
    slip: str = ""


@dataclass(frozen=True)
class Control:
    form: str  # "for", "while", "break", "skip" or "if"
    source: Source
    body: list
    otherwise: list


def _handovers(items):
    ops = (op for item in items if isinstance(item, list) for op in item)
    return [op for op in ops if op[0] in ("push", "pop", "send", "receive")]


class CountedProgram(Program):
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.width = rng.choice([1, 1, 2, 2, 2, 3])
        self.depths = [rng.choice([1, 1, 2]) for _ in range(RINGS)] + [rng.choice([1, 2])]
        self.names = [(core, n) for core in range(self.width) for n in range(2)]
        self.styles = [rng.choice(["reset", "rising", "rising", "total", "take"]) for _ in range(SEMAPHORES)]
        self.idioms = [self.ring, self.ring, self.ring, self.message, self.gather, self.exchange, self.pipe]
        self.idioms += [self.multicast, self.multicast, self.barrier, self.shared_load] * (self.width > 1)
        self.counts, self.bodies, self.controls = Counter(), [], []
        self.threads = self.section(0)
        self.slip = ""

    def break_one_step(self):
        whole, self.threads = self.threads, self.rng.choice(self.bodies)
        self.mutate()
        self.threads = whole

    def let_slip(self, slip):
        """Make one thread disagree on a value that steers its rings or pipes. False if none can in this way."""
        choices = []
        for ops, n, thread in self.controls:
            passed_on = ops[n].source.route in ("store", "copy") and thread[1]
            if _handovers(ops[n].body) and (passed_on or slip != "changed after"):
                choices.append((ops, n))
        if not choices:
            return False
        ops, n = self.rng.choice(choices)
        self.slip, ops[n] = slip, replace(ops[n], source=replace(ops[n].source, slip=slip))
        return _handovers(ops[n].body) != _handovers(ops[n].otherwise)  # or else the way that it goes steers nothing

    def wait_for(self, thread, semaphore, added):
        style = self.styles[semaphore]
        if style in ("rising", "total"):
            self.threads[thread].append(("expect", semaphore, "ge" if style == "rising" else "eq", added))
        else:
            undo = ("set", 0) if style == "reset" else ("add", -added)
            self.threads[thread].append(("poll", semaphore, "eq" if style == "reset" else "ge", added))
            self.threads[thread].append(("signal", semaphore, *undo, (thread[0], 1)))

    def exchange(self):
        one, other = self.pair()
        self.tell(one, other)
        self.tell(other, one)

    def section(self, depth):
        """Each thread's operations: at the top, at least one of them is a loop or a branch."""
        rng, whole = self.rng, {thread: [] for thread in self.names}
        nested = [
            depth == 0 or (depth == 1 and rng.random() < 0.3),
            *[rng.random() < 0.2 - depth] * (rng.random() < 0.4),
        ]
        for is_control in rng.sample(nested, len(nested)):
            if is_control:
                self.control(whole, depth)
                continue
            self.threads = {thread: [] for thread in self.names}
            rng.choice(self.idioms)()
            self.bodies.append(self.threads)
            for thread, ops in self.threads.items():
                whole[thread].append(ops)
        return whole

    def control(self, whole, depth):
        rng, body = self.rng, self.section(depth + 1)
        form = rng.choice(["for", "for", "for", "while", "break", "skip", "if"])
        otherwise = self.section(2) if form == "if" and rng.random() < 0.5 else {thread: [] for thread in self.names}
        route = rng.choice(["load", "load", "store", "copy", "pipe" if depth == 0 else "load"])
        source = Source(rng.randrange(CELLS), rng.random() < 0.7, route)
        for thread in self.names:
            own = rng.choice(["for", "while"]) if form in ("for", "while") and rng.random() < 0.2 else form
            whole[thread].append(Control(own, source, body[thread], otherwise[thread]))
            self.controls.append((whole[thread], len(whole[thread]) - 1, thread))

    # Written out.

    def with_data(self, first, second):
        """What the search takes, when the two tensors of counts hold these cells."""
        threads = {}
        for thread, items in self.threads.items():
            threads[thread] = ops = []
            self.write_out(items, thread, 0, (first, second), Counter(), ops)
        return SimpleNamespace(width=self.width, depths=self.depths, threads=threads)

    def value(self, source, thread, outer, data, ops):
        at = source.cell + outer * source.moving
        through_ring = source.route in ("store", "copy")
        if through_ring:
            ends = ("wait", "read", "pop") if thread[1] else ("reserve", "write", "push")
            ops += [(ends[0], CONTROL), (ends[1], (ends[0], CONTROL, 0)), (ends[2], CONTROL)]
        if self.slip == "a written tensor":
            ops.append(("write" if source.slip else "read", WRITTEN))
        value = data[source.slip == "another tensor"][(at + (source.slip == "another element")) % CELLS]
        if source.slip in ("changed after", "a written tensor"):
            value += UNIT
        return (value % 256 if source.slip == "narrowed" else value) // UNIT + (source.slip == "off by one")

    def write_out(self, items, thread, outer, data, totals, ops):
        for item in items:
            if isinstance(item, list):
                for op in item:
                    if op[0] == "expect":
                        totals[op[1]] += op[3]
                    ops.append(("poll", *op[1:3], totals[op[1]]) if op[0] == "expect" else op)
                continue
            n = self.value(item.source, thread, outer, data, ops)
            if item.form == "if":
                self.write_out(item.body if n > 0 else item.otherwise, thread, outer, data, totals, ops)
                continue
            rounds = {"break": range(min(n, 3) if n >= 0 else 3), "skip": [i for i in range(3) if i != n]}
            for i in rounds.get(item.form, range(n)):
                self.write_out(item.body, thread, i, data, totals, ops)

    # As IR.

    def kernel(self):
        x, tables = tensor("x", (ELEMENTS,)), [tensor(name, (CELLS,), int32) for name in ("first", "second")]
        rings = [ir.Ring(f"ring{n}", float32, (1,), depth) for n, depth in enumerate(self.depths[:RINGS])]
        semaphores, pipe = [ir.Semaphore(f"semaphore{n}") for n in range(SEMAPHORES)], ir.Pipe("pipe")
        control, pipes = (
            ir.Ring("control", int32, (1,), self.depths[CONTROL]),
            [ir.Pipe(f"counts{n}") for n in range(2)],
        )
        bodies = []
        for n in range(2):
            translate = Translation(n, x, rings, semaphores, pipe, self.width)
            writer = _Writer(n, translate, tables, control, pipes[n], self.width)
            early = [writer.deliver(item.source) for item in self.threads[0, n] if isinstance(item, Control)]
            body = [ir.Store(translate.buffer, (ex.ZERO,), ex.const(0, float32)), *chain(*early)]
            for core in range(self.width):
                body.append(ir.If(ex.eq(COLUMN, core), writer.body(self.threads[core, n], ex.ZERO)))
            bodies.append(body)
        return kernel((x, *tables), *bodies, grid=(1, self.width))


class _Writer:
    """Writes one program."""

    def __init__(self, n, translate, tables, ring, pipe, width):
        self.n, self.translate, self.tables, self.ring, self.pipe, self.width = n, translate, tables, ring, pipe, width
        self.numbers, self.inboxes = count(), {}

    def name(self, word):
        return f"{word}{self.n}_{next(self.numbers)}"

    def deliver(self, source):
        """Core 0 sends a cell to every core, before anything else happens."""
        if source.route != "pipe":
            return []
        outbox, inbox = (ir.Buffer(self.name("box"), int32, (1,)) for _ in range(2))
        self.inboxes[source.cell], handle = inbox, ir.Transfer(self.name("handle"))
        load = ir.Copy(box(self.tables[0], (source.cell,), (1,)), ex.whole(outbox))
        send = ir.Send(self.pipe, ex.whole(outbox), cores(0, 0, 1, self.width), handle)
        receive = ir.Receive(self.pipe, ex.whole(inbox), cores(0, 0), handle)
        return [ir.If(ex.eq(COLUMN, 0), (load, send)), receive, ir.Await(handle)]

    def value(self, source, outer, body):
        def cell(table=0, shift=0):
            return self.tables[table], (ex.mod(ex.add(source.cell + shift, outer if source.moving else 0), CELLS),)

        raw, slot = ir.Var(self.name("raw"), int32), ir.Slot(self.name("slot"), self.ring)
        value, unit = ex.load(*cell()), ex.const(UNIT, int32)
        if source.route == "pipe":
            value = ex.load(self.inboxes[source.cell], (ex.ZERO,))
        if source.route in ("store", "copy") and self.n:
            body += [ir.Wait(slot), ir.Assign(raw, ex.load(slot, (ex.ZERO,))), ir.Pop(self.ring)]
            value = raw
        elif source.route in ("store", "copy"):
            fill = ir.Copy(box(*cell(), (1,)), ex.whole(slot))
            body += [ir.Reserve(slot), fill if source.route == "copy" else ir.Store(slot, (ex.ZERO,), value)]
            body.append(ir.Push(self.ring))
        match source.slip:
            case "another element" | "another tensor":
                value = ex.load(*cell(source.slip == "another tensor", source.slip == "another element"))
            case "changed after":
                value = ex.op("add", value, unit)
            case "a written tensor":
                body.append(ir.Store(*cell(), ex.op("add", value, unit)))
                value = ex.load(*cell())
            case "narrowed":
                value = ex.cast(value, uint8)
        result = ir.Var(self.name("n"))
        body.append(ir.Assign(result, ex.add(ex.floordiv(value, UNIT), int(source.slip == "off by one"))))
        return result

    def body(self, items, outer):
        body = []
        for item in items:
            if isinstance(item, Control):
                self.control(item, outer, body)
                continue
            for op in item:
                if op[0] != "expect":
                    body.append(self.translate(op, NOWHERE))
                    continue
                total = ir.Var(f"total{self.n}_{op[1]}")
                body.append(ir.Assign(total, ex.add(total, op[3])))
                body.append(ir.SemaphoreWait(self.translate.semaphores[op[1]], op[2], total))
        return tuple(body)

    def control(self, item, outer, body):
        n, i = self.value(item.source, outer, body), ir.Var(self.name("i"))
        if item.form == "if":
            body.append(ir.If(ex.lt(0, n), self.body(item.body, outer), self.body(item.otherwise, outer)))
        elif item.form == "for":
            body.append(ir.For(i, ex.ZERO, n, ex.ONE, self.body(item.body, i)))
        elif item.form == "while":
            body.append(ir.Assign(i, ex.ZERO))
            body.append(ir.While(ex.lt(i, n), (*self.body(item.body, i), ir.Assign(i, ex.add(i, 1)))))
        else:
            leave = ir.If(ex.eq(i, n), (ir.Break() if item.form == "break" else ir.Continue(),))
            body.append(ir.For(i, ex.ZERO, ex.index(3), ex.ONE, (leave, *self.body(item.body, i))))


def data_sets(seed):
    rng = random.Random(seed)
    yield from (([n * UNIT] * CELLS, [(n + 1) * UNIT] * CELLS) for n in (0, 1, 2))
    for _ in range(3):
        yield [[rng.randint(-1, 3) * UNIT for _ in range(CELLS)] for _ in range(2)]


def search(program, seed, most_states):
    """The first fault that any of the data sets leads to; else "sound", or "too large" if none could be searched."""
    outcome = "too large"
    for data in data_sets(seed):
        if (fault := Search(program.with_data(*data)).fault(most_states)) is None:
            outcome = "sound"
        elif fault != "too large":
            return fault
    return outcome


def program_for(seed):
    """A program as it comes, or else a mutant of one that is proved, and the kind of mutant."""
    if seed % 3 == 0:
        return CountedProgram(seed), ""
    kind = SLIPS[seed // 3 % len(SLIPS)] if seed % 3 == 1 else "a broken step"
    for attempt in count():
        program = CountedProgram(f"{seed}.{attempt}")
        if check(program.kernel()).status == "proved":
            if kind not in SLIPS:
                program.break_one_step()
            if kind not in SLIPS or program.let_slip(kind):
                return program, kind


def compare(seeds, most_states):
    """The seeds for each kind of mutant, finding of the search, and verdict."""
    outcomes = {}
    for seed in seeds:
        program, kind = program_for(seed)
        key = kind, search(program, seed, most_states), check(program.kernel()).status
        outcomes.setdefault(key, []).append(seed)
    return outcomes
