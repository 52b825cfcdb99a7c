"""Small random programs, and a search of all their interleavings that shares no code with the checker.

A program is a list of operations for each thread (core, number) of one row of cores. A place is a tensor's element
("tensor", n), a thread's own ("buffer",), or an element of the slot last bound ("reserve" or "wait", ring, n). Cores
are (first, count). A transfer's handle is None if it is awaited at once.
"""

import random
from collections import Counter
from itertools import combinations

from handmade import COLUMN, box, cores, kernel, loop, tensor

from corelane.dataflow import ir
from corelane.dataflow.checker.proof import check
from corelane.dataflow.errors import Span
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import float32

ELEMENTS, SEMAPHORES, RINGS = 3, 3, 2
BUFFER = ("buffer",)


class Program:
    """Idioms that are right on their own, sharing a few semaphores, rings and elements, and then perhaps mutated."""

    def __init__(self, seed, most_idioms=3):
        rng = self.rng = random.Random(seed)
        self.width = rng.choice([1, 2, 2, 2, 3, 3])
        self.depths = [rng.choice([1, 1, 2]) for _ in range(RINGS)]
        self.threads = {(core, n): [] for core in range(self.width) for n in range(2)}
        self.counts = Counter()
        idioms = [self.ring, self.message, self.message, self.gather, self.tokens, self.pipe]
        idioms += [self.multicast, self.multicast, self.barrier, self.shared_load] * (self.width > 1)
        if seed % 3 == 0:
            self.tangle()
            return
        for _ in range(rng.randint(1, most_idioms)):
            idiom, state = rng.choice(idioms), rng.getstate()
            for _ in range(rng.choice([1, 1, 2])):  # a second round with the same choices
                rng.setstate(state)
                idiom()
        for _ in range(rng.choice([0, 0, 1, 1, 2])):
            self.mutate()

    def element(self):
        return "tensor", self.rng.randrange(ELEMENTS)

    def pair(self):
        return self.rng.sample(list(self.threads), 2)

    def wait_for(self, thread, semaphore, added):
        """Wait for what has been added, in one of the ways that people do."""
        style = self.rng.choice(["reset", "total", "at least", "at least", "take"])
        self.counts[semaphore, thread[0]] += added
        total = self.counts[semaphore, thread[0]]
        self.threads[thread].append(("poll", semaphore, "eq" if style in ("reset", "total") else "ge", total))
        if style in ("reset", "take"):
            undo = ("set", 0) if style == "reset" else ("add", -total)
            self.threads[thread].append(("signal", semaphore, *undo, (thread[0], 1)))
            self.counts[semaphore, thread[0]] = 0

    def tell(self, sender, receiver):
        semaphore = self.rng.randrange(SEMAPHORES)
        setting = self.rng.random() < 0.3
        change = ("set", self.counts[semaphore, receiver[0]] + 1) if setting else ("add", 1)
        self.threads[sender].append(("signal", semaphore, *change, (receiver[0], 1)))
        self.wait_for(receiver, semaphore, 1)

    def use(self, thread, mode, element):
        if self.rng.random() < 0.6:
            self.threads[thread].append((mode, element))
        else:
            ends = (element, BUFFER) if mode == "read" else (BUFFER, element)
            self.threads[thread] += [("copy", *ends, None, 0), ("await", 0)]

    def consume(self, core, ring):
        block = "wait", ring, 0
        out = [("read", block)] if self.rng.random() < 0.7 else [("copy", block, self.element(), None, 0), ("await", 0)]
        self.threads[core, 1] += [("wait", ring), *out, ("pop", ring)]

    def ring(self):
        core, ring = self.rng.randrange(self.width), self.rng.randrange(RINGS)
        load = [("copy", self.element(), ("reserve", ring, 0), None, 1), ("await", 1)]
        self.threads[core, 0] += [("reserve", ring), *load, ("push", ring)]
        self.consume(core, ring)

    def message(self):
        (writer, reader), element = self.pair(), self.element()
        self.use(writer, "write", element)
        self.tell(writer, reader)
        self.use(reader, self.rng.choice(["read", "read", "write"]), element)
        if self.rng.random() < 0.6:
            self.tell(reader, writer)

    def gather(self):
        reader, *writers = self.rng.sample(list(self.threads), min(3, len(self.threads)))
        semaphore, mode = self.rng.randrange(SEMAPHORES), self.rng.choice(["write", "atomic", "atomic"])
        for n, writer in enumerate(writers):
            self.threads[writer] += [(mode, ("tensor", n * (mode == "write")))]
            self.threads[writer] += [("signal", semaphore, "add", 1, (reader[0], 1))]
        self.wait_for(reader, semaphore, len(writers))
        self.use(reader, "read", ("tensor", 0))

    def tokens(self):
        self.tell(*self.pair())

    def barrier(self):
        semaphore, n, iteration = self.rng.randrange(SEMAPHORES), self.rng.randrange(2), self.rng.randrange(self.width)
        self.use((iteration, n), "write", element := self.element())
        for core in range(self.width):
            self.threads[core, n].append(("signal", semaphore, "add", 1, (0, self.width)))
            self.wait_for((core, n), semaphore, self.width)
        self.use(((iteration + 1) % self.width, n), "read", element)

    def multicast(self):
        ring, (ready, sent) = self.rng.randrange(RINGS), self.rng.sample(range(SEMAPHORES), 2)
        block, others, sender = ("reserve", ring, 0), (1, self.width - 1), self.threads[0, 0]
        sender += [("reserve", ring), ("write", block)]
        self.wait_for((0, 0), ready, self.width - 1)
        change = ("add", 1) if self.rng.random() < 0.5 else ("set", self.counts[sent, 1] + 1)
        sender += [("copy", block, block, others, 1), ("await", 1), ("signal", sent, *change, others), ("push", ring)]
        for core in range(1, self.width):
            self.threads[core, 0] += [("reserve", ring), ("signal", ready, "add", 1, (0, 1))]
            self.wait_for((core, 0), sent, 1)
            self.threads[core, 0].append(("push", ring))
        for core in range(self.width):
            self.consume(core, ring)

    def pipe(self):
        (sender, receiver), element, handle = self.pair(), self.element(), self.rng.choice([None, 2])
        ending = [("await", 2)] * (handle is not None)
        self.use(sender, "write", element)
        self.threads[sender] += [("send", BUFFER, (receiver[0], 1), handle), *ending]
        self.threads[receiver] += [("receive", BUFFER, sender[0], handle), *ending]
        self.use(receiver, "read", element)

    def shared_load(self):
        ring, element = self.rng.randrange(RINGS), self.element()
        for core in range(self.width):
            self.threads[core, 0] += [("reserve", ring), ("share", element, ("reserve", ring, 0)), ("push", ring)]
            self.consume(core, ring)

    def tangle(self):
        """Signals and waits that all end in one order, between a write and a read that they may or may not order."""
        rng, semaphore = self.rng, self.rng.randrange(SEMAPHORES)
        threads = rng.sample(list(self.threads), min(rng.choice([3, 3, 4]), len(self.threads)))
        rounds, thread, strict = rng.randint(2, 5), threads[0], rng.random() < 0.5
        written, read = rng.randrange(2), rng.randrange(1, rounds)
        for n in range(rounds):
            receiver = rng.choice([other for other in threads if other != thread])
            if n == written:
                self.threads[thread].append(("write", ("tensor", 0)))
            if rng.random() < 0.3:
                semaphore = rng.randrange(SEMAPHORES)
            for sender in [thread, *rng.sample(threads, rng.choice([0, 0, 1]))]:
                to = (0, self.width) if rng.random() < 0.3 else (receiver[0], 1)
                how, value = rng.choice([("add", 1)] * 8 + [("add", 2), ("add", -1), ("set", n), ("set", n + 2)])
                self.threads[sender].append(("signal", semaphore, how, value, to))
                for core in range(to[0], sum(to)):
                    self.counts[semaphore, core] = value + self.counts[semaphore, core] * (how == "add")
            test = "eq" if rng.random() < 0.2 else "ge"
            slack = 0 if strict or test == "eq" else rng.randrange(2)
            self.threads[receiver].append(("poll", semaphore, test, self.counts[semaphore, receiver[0]] - slack))
            if n == read:
                self.threads[receiver].append(("read", ("tensor", 0)))
            thread = receiver if rng.random() < 0.7 else rng.choice(threads)

    def mutate(self):
        rng = self.rng
        ops = rng.choice([ops for ops in self.threads.values() if ops])
        at, how = rng.randrange(len(ops)), rng.choice(["delete", "duplicate", "swap", "swap", "move", "miscount"])
        if how == "miscount" and (counted := [n for n, op in enumerate(ops) if op[0] in ("poll", "signal")]):
            op = ops[at := rng.choice(counted)]
            ops[at] = (*op[:3], op[3] + rng.choice([-1, 1]), *op[4:])
        elif how == "duplicate":
            ops.insert(at, ops[at])
        else:
            op = ops.pop(at)
            if how != "delete":
                ops.insert(at + 1 if how == "swap" else rng.randint(0, len(ops)), op)

    def kernel(self, arrange=lambda thread, body: body):
        """The program as IR. `arrange` may put each thread's statements in loops."""
        x = tensor("x", (ELEMENTS,))
        rings = [ir.Ring(f"ring{n}", float32, (1,), depth) for n, depth in enumerate(self.depths)]
        semaphores, pipe = [ir.Semaphore(f"semaphore{n}") for n in range(SEMAPHORES)], ir.Pipe("pipe")
        bodies = []
        for n in range(2):
            translate = Translation(n, x, rings, semaphores, pipe, self.width)
            body = [ir.Store(translate.buffer, (ex.ZERO,), ex.const(0, float32))]
            for core in range(self.width):
                ops = enumerate(self.threads[core, n], 1)
                statements = [translate(op, Span(f"core{core}-thread{n}", line)) for line, op in ops]
                body.append(ir.If(ex.eq(COLUMN, core), tuple(arrange((core, n), statements))))
            bodies.append(body)
        return kernel((x,), *bodies, grid=(1, self.width))


class Translation:
    def __init__(self, n, x, rings, semaphores, pipe, width):
        self.x, self.rings, self.semaphores, self.pipe, self.width = x, rings, semaphores, pipe, width
        self.buffer, self.value = ir.Buffer(f"buffer{n}", float32, (1,)), ir.Var(f"value{n}", float32)
        self.slots = {(e, r): ir.Slot(f"{e}{r}_{n}", rings[r]) for e in ("reserve", "wait") for r in range(RINGS)}
        self.handles = {None: None} | {h: ir.Transfer(f"handle{h}_{n}") for h in range(3)}

    def region(self, place):
        if place[0] == "tensor":
            return box(self.x, place[1:], (1,))
        return ex.whole(self.buffer if place == BUFFER else self.slots[place[:2]])

    def __call__(self, op, span):
        def row(to):
            return to and cores(0, to[0], 1, to[1])

        region, one = self.region, ex.const(1, float32)
        match op:
            case ("reserve" | "wait" as end, ring):
                return (ir.Reserve if end == "reserve" else ir.Wait)(self.slots[end, ring], span=span)
            case ("push" | "pop" as end, ring):
                return (ir.Push if end == "push" else ir.Pop)(self.rings[ring], span=span)
            case ("read", place):
                return ir.Assign(self.value, ex.load(region(place).memory, region(place).origin), span=span)
            case ("write", place):
                return ir.Store(region(place).memory, region(place).origin, one, span=span)
            case ("atomic", place):
                return ir.Atomic("add", region(place).memory, region(place).origin, one, span=span)
            case ("copy", src, dst, to, handle):
                return ir.Copy(region(src), region(dst), self.handles[handle], None, row(to), span=span)
            case ("await", handle):
                return ir.Await(self.handles[handle], span=span)
            case ("poll", semaphore, test, value):
                return ir.SemaphoreWait(self.semaphores[semaphore], test, ex.index(value), span=span)
            case ("signal", semaphore, how, value, to):
                return ir.Signal(self.semaphores[semaphore], how, ex.index(value), row(to), span=span)
            case ("send", src, to, handle):
                return ir.Send(self.pipe, region(src), row(to), self.handles[handle], span=span)
            case ("receive", dst, sender, handle):
                return ir.Receive(self.pipe, region(dst), cores(0, sender), self.handles[handle], span=span)
            case ("share", src, dst):
                return ir.SharedLoad(region(src), region(dst), row((0, self.width)), span=span)


class Fault(Exception):
    pass


class Search:
    """Visits every reachable state. A multicast signal reaches its cores one at a time, in any order."""

    def __init__(self, program):
        self.width, self.depths, self.names = program.width, program.depths, list(program.threads)
        self.code = []
        for ops in program.threads.values():
            self.code.append([])
            for op in ops:
                at_once = op[0] in ("copy", "send", "receive") and op[-1] is None
                self.code[-1] += [op, ("await", None)] if at_once else [op]
        self.done = [[Counter(op[:2] for op in ops[:pc]) for pc in range(len(ops) + 1)] for ops in self.code]
        self.flights = [[self.in_flight(t, pc) for pc in range(len(ops) + 1)] for t, ops in enumerate(self.code)]
        self.observed = {}

    def in_flight(self, t, pc):
        """Where the transfers stand that a thread has started and that have not ended."""
        ops = self.code[t]

        def has_ended(at):
            if ops[at][0] == "share":
                ring = ops[at][2][1]
                return self.done[t][pc]["push", ring] >= self.done[t][at]["reserve", ring] > 0
            return ("await", ops[at][-1]) in ops[at:pc]

        return [at for at in range(pc) if ops[at][0] in ("copy", "send", "receive", "share") and not has_ended(at)]

    def count(self, pcs, core, what, ring):
        return sum(self.done[t][pcs[t]][what, ring] for t in (2 * core, 2 * core + 1))

    def accesses(self, t, at):
        """(mode, address, the slot's end and block number or None, whether it is remote) for one operation."""
        op, own = self.code[t][at], t // 2

        def access(mode, place, core=own):
            if place[0] in ("tensor", "buffer"):
                return mode, place if place[0] == "tensor" else ("buffer", t), None, False
            block = self.done[t][at][place[:2]] - 1
            if block < 0:
                raise Fault("protocol")
            return mode, (core, place[1], block % self.depths[place[1]]), (place[0], block), core != own

        if op[0] in ("read", "write", "atomic"):
            return [access(*op)]
        if op[0] in ("copy", "share"):
            targets = range(op[3][0], sum(op[3])) if op[0] == "copy" and op[3] else [own]
            return [access("read", op[1]), *(access("write", op[2], core) for core in targets)]
        return [access("read" if op[0] == "send" else "write", op[1])] if op[0] in ("send", "receive") else []

    def inspect(self, pcs):
        """Raise if accesses that are under way, or could be, conflict or lack their slot."""
        under_way = []
        for t, pc in enumerate(pcs):
            starting = [pc] if pc < len(self.code[t]) else []
            for at in self.flights[t][pc] + starting:
                for mode, address, slot, remote in self.accesses(t, at):
                    if at < pc or self.code[t][at][0] in ("read", "write", "atomic"):
                        under_way.append((mode, address))
                    if slot is None or (remote and at == pc):
                        continue
                    (core, ring, position), (end, block) = address, slot
                    if remote:
                        held = range(self.count(pcs, core, "push", ring), self.count(pcs, core, "reserve", ring))
                        if all(n % self.depths[ring] != position for n in held):
                            raise Fault("race")
                    elif self.done[t][pc]["push" if end == "reserve" else "pop", ring] > block:
                        if not (at < pc and end == "reserve" and mode == "read"):  # a source may outlast its push
                            raise Fault("race" if at < pc else "protocol")
        for (mode, address), (other_mode, other_address) in combinations(under_way, 2):
            if address == other_address and not mode == other_mode != "write":
                raise Fault("race")

    def observe(self, what, value):
        if self.observed.setdefault(what, value) != value:
            raise Fault("race")  # the result depends on the order

    def perform(self, t, at, memory, modes=("read", "write", "atomic")):
        """Every write leaves its own name, and every read must see the same name in every order."""
        for mode, address, slot, _ in self.accesses(t, at):
            if mode not in modes:
                continue
            if mode == "read":
                if slot and address not in memory:
                    raise Fault("protocol")
                self.observe((t, at), memory.get(address))
            else:
                memory[address] = frozenset([(t, at), *(memory.get(address, ()) if mode == "atomic" else ())])

    def partners(self, queues, t, at):
        """The operations that a send or receive has met so far, and how many it needs."""
        op, core, queues = self.code[t][at], t // 2, dict(queues)
        pairs = [(core, c) for c in range(op[2][0], sum(op[2]))] if op[0] == "send" else [(op[2], core)]
        other = "receive" if op[0] == "send" else "send"
        places = [(queues.get((other, *pair), ()), queues[op[0], *pair].index((t, at))) for pair in pairs]
        return [queue[n] for queue, n in places if n < len(queue)], len(pairs)

    def steps(self, state, t):
        """The states that one step of a thread leads to, each with whether that step is sure to be possible."""
        pcs, reached, counters, memory, queues = state
        pc, core, memory, sure = pcs[t], t // 2, dict(memory), True
        op, done = self.code[t][pc], self.done[t][pc]
        onward = (*pcs[:t], pc + 1, *pcs[t + 1 :])
        if op[0] in ("reserve", "push", "wait", "pop"):
            ends = ("reserve", "push") if op[0] in ("reserve", "push") else ("wait", "pop")
            if any(self.done[t ^ 1][pcs[t ^ 1]][end, op[1]] for end in ends):
                raise Fault("protocol")
            if op[0] == ends[1] and done[ends[1], op[1]] == done[ends[0], op[1]]:
                raise Fault("protocol")
        match op:
            case ("reserve", ring) if done[op] - self.count(pcs, core, "pop", ring) == self.depths[ring]:
                return
            case ("wait", ring) if done[op] == self.count(pcs, core, "push", ring):
                return
            case ("pop", ring):
                memory.pop((core, ring, done[op] % self.depths[ring]), None)
            case ("poll", semaphore, test, value):
                now = counters[core * SEMAPHORES + semaphore]
                if now < value or (now > value and test == "eq"):
                    return
            case ("signal", semaphore, how, value, (first, count)):
                left = {c for c in range(first, first + count) if (t, c) not in reached}
                for target in left:
                    changed, n = list(counters), target * SEMAPHORES + semaphore
                    changed[n] = value + changed[n] * (how == "add")
                    if len(left) == 1:
                        yield (onward, frozenset(r for r in reached if r[0] != t), tuple(changed), *state[3:]), True
                    else:
                        yield (pcs, reached | {(t, target)}, tuple(changed), *state[3:]), True
                return
            case ("read" | "write" | "atomic", _):
                self.perform(t, pc, memory)
            case ("send" | "receive", _, to, _):
                grown = dict(queues)
                for pair in [(core, c) for c in range(to[0], sum(to))] if op[0] == "send" else [(to, core)]:
                    grown[op[0], *pair] = (*grown.get((op[0], *pair), ()), (t, pc))
                queues = frozenset(grown.items())
            case ("share", *_):
                iteration = sum(each[0] == "share" for each in self.code[t][:pc])
                for u in range(t % 2, len(pcs), 2):
                    calls = [each for each in self.code[u][: pcs[u] + 1] if each[0] == "share"]
                    sure = sure and len(calls) > iteration
                    if len(calls) > iteration and calls[iteration] != op:
                        raise Fault("protocol")
        if pc in self.flights[t][pc + 1]:  # when a transfer moves its data matters only if `inspect` finds a race
            self.perform(t, pc, memory, ["read"])
        for at in set(self.flights[t][pc]) - set(self.flights[t][pc + 1]):
            if self.code[t][at][0] in ("send", "receive"):
                met, needed = self.partners(queues, t, at)
                if len(met) < needed:
                    return
                self.observe((t, at, "met"), met)
            self.perform(t, at, memory, ["write"])
        if op[0] == "push" and (core, op[1], done[op] % self.depths[op[1]]) not in memory:
            raise Fault("protocol")
        yield (onward, reached, counters, frozenset(memory.items()), queues), sure

    def fault(self, most_states=200_000):
        """ "deadlock", "race", "protocol", None if there is none, or "too large"."""
        start = (0,) * len(self.code), frozenset(), (0,) * (self.width * SEMAPHORES), frozenset(), frozenset()
        seen, stack, inspected = {start}, [start], set()
        try:
            while stack:
                state = stack.pop()
                if state[0] not in inspected:
                    inspected.add(state[0])
                    self.inspect(state[0])
                running = [t for t, pc in enumerate(state[0]) if pc < len(self.code[t])]
                moves = [move for t in running for move in self.steps(state, t)]
                if running and not any(sure for _, sure in moves):
                    raise Fault("deadlock")
                if not running:
                    if any(flights[-1] for flights in self.flights):
                        raise Fault("protocol")
                    self.observe("result", {item for item in state[3] if item[0][0] == "tensor"})
                new = {following for following, _ in moves} - seen
                seen |= new
                stack += new
                if len(seen) > most_states:
                    return "too large"
        except Fault as fault:
            return str(fault)
        return None


def compare(seeds, most_states=200_000):
    """The seeds for each pair of the search's finding and the checker's."""
    outcomes = {}
    for seed in seeds:
        program = Program(seed)
        verdict = check(program.kernel())
        said = verdict.status
        if verdict.error is not None:
            on_semaphore = verdict.error.message.startswith("race on `semaphore")
            said = type(verdict.error).__name__ + " on a semaphore" * on_semaphore
        outcomes.setdefault((Search(program).fault(most_states) or "sound", said), []).append(seed)
    return outcomes


def repeated(seed):
    """A random program with its threads in loops, nested or not, which may start or end out of step."""
    program, rng = Program(seed, most_idioms=2), random.Random(seed)
    outer, inner, odd = rng.choice([1, 5]), rng.randint(4, 9), rng.random() < 0.4
    unlucky = rng.choice(list(program.threads))

    def arrange(thread, body):
        i, j = (ir.Var(f"{name}{thread[0]}{thread[1]}") for name in "ij")
        extra = rng.choice([-1, 1]) * (odd and thread == unlucky)
        match rng.randrange(4):
            case 0:
                return [loop(i, outer * inner + extra, *body)]
            case 1:  # the same steps, with the loop's seam elsewhere
                cut = rng.randint(0, len(body))
                return [*body[:cut], loop(i, outer * inner - 1 + extra, *body[cut:], *body[:cut]), *body[cut:]]
            case 2:
                return [loop(i, outer, *body, loop(j, inner - 1, *body)), *body * (extra > 0)]
        return [loop(i, outer, loop(j, inner + extra, *body))]

    for thread, ops in program.threads.items():  # tensors that are written need ordering, which no summary has
        reading = [op for op in ops if op[0] not in ("write", "atomic") or op[1][0] != "tensor"]
        program.threads[thread] = [
            (*op[:2], BUFFER, *op[3:]) if op[0] == "copy" and op[2][0] == "tensor" and op[1] != BUFFER else op
            for op in reading
            if not (op[0] == "copy" and op[1] == BUFFER)
        ]
    return program.kernel(arrange)
