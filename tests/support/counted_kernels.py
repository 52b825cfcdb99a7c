"""Sound kernels in which loaded values decide how the programs synchronise, and arguments to try them on.

Each takes int32 `counts` of shape (4, 4), `x` of shape (16, 4) and `out` of shape (4, 8, 4).
"""

import numpy as np

import corelane as cl

KERNELS = {}
ROW = (4,)


def counted(columns):
    def register(function):
        KERNELS[function.__name__] = cl.kernel(grid=(1, columns))(function)
        return KERNELS[function.__name__]

    return register


def arguments(seed=0):
    rng = np.random.default_rng(seed)
    counts = rng.integers(-1, 5, (4, 4)).astype(np.int32)
    return counts, rng.integers(0, 9, (16, 4)).astype(np.float32), np.zeros((4, 8, 4), np.float32)


def rings(number, depth=2):
    return [cl.CircularBuffer(ROW, cl.float32, depth) for _ in range(number)]


def fetch(ring, source):
    with ring.reserve() as block:
        cl.copy(source, block).wait()


def drain(ring, destination):
    with ring.wait() as block:
        cl.copy(block, destination).wait()


def double(source, destination):
    with source.wait() as block, destination.reserve() as result:
        result.store(block * 2)


def tell(ring, value):
    with ring.reserve() as slot:
        slot[0] = value


def hear(ring):
    with ring.wait() as slot:
        return slot[0]


def total_of(ring, count, result):
    total = cl.zeros(ROW)
    for _ in range(count):
        with ring.wait() as block:
            total = total + block
    with result.reserve() as slot:
        slot.store(total)


def three_stages(x, out, indices):
    """A reader, a compute program and a writer, each of which runs `indices(stage, body)`."""
    loaded, doubled = rings(2)

    @cl.datamovement
    def read():
        indices(0, lambda i: fetch(loaded, x[i]))

    @cl.compute
    def compute():
        indices(1, lambda i: double(loaded, doubled))

    @cl.datamovement
    def write():
        indices(2, lambda i: drain(doubled, out[cl.core()[1], i]))


@counted(4)
def variable_lengths(counts, x, out):
    def indices(_, body):
        for i in range(counts[0, cl.core()[1]], counts[1, cl.core()[1]]):
            body(i)

    three_stages(x, out, indices)


@counted(2)
def nested_counts(counts, x, out):
    def indices(_, body):
        for expert in range(counts[0, cl.core()[1]]):
            for token in range(counts[1, expert]):
                for _ in range(counts[2, token] % 3):
                    body(token)

    three_stages(x, out, indices)


@counted(2)
def loops_of_three_forms(counts, x, out):
    def indices(stage, body):
        n, i = counts[0, cl.core()[1]], 0
        if stage == 0:
            for i in range(n):
                body(i)
        elif stage == 1:
            while i < n:
                body(i)
                i += 1
        else:
            while True:
                if i >= n:
                    break
                body(i)
                i += 1

    three_stages(x, out, indices)


@counted(2)
def breaks_and_skips(counts, x, out):
    def indices(stage, body):
        for i in range(1000):
            page = counts[i // 4, i % 4]
            if page < 0 or i > 20:
                break
            if stage == 0:
                if page == 2:
                    continue
                body(i)
            elif page != 2:
                body(i)

    three_stages(x, out, indices)


@counted(2)
def chases_pointers(counts, x, out):
    def indices(_, body):
        node, steps = counts[0, cl.core()[1]], 0
        while node > 0 and steps < 6:
            body(steps)
            node, steps = counts[1, node], steps + 1

    three_stages(x, out, indices)


@counted(2)
def searches_for_its_count(counts, x, out):
    def indices(_, body):
        n = 0
        for j in range(counts[0, 0]):
            if counts[1, j] > cl.core()[1]:
                n += counts[2, j]
        if n > 8:
            n = 8
        for i in range(n):
            body(i)

    three_stages(x, out, indices)


@counted(4)
def shares_out_the_rows(counts, x, out):
    loaded, doubled = rings(2)
    me = cl.core()[1]

    @cl.datamovement
    def read():
        for i in range(me, counts[0, 0] * 2, 4):
            fetch(loaded, x[i])

    @cl.compute
    def compute():
        for _ in range(me, counts[0, 0] * 2, 4):
            double(loaded, doubled)

    @cl.datamovement
    def write():
        for i in range(me, counts[0, 0] * 2, 4):
            drain(doubled, out[0, i])


@counted(2)
def experts_from_a_table_in_a_ring(counts, x, out):
    (loaded, summed), table = rings(2), cl.CircularBuffer((4,), cl.int32)
    me = cl.core()[1]

    @cl.datamovement
    def read():
        fetch(table, counts[me])
        for expert in range(4):
            if counts[me, expert] > 0:
                for token in range(counts[me, expert]):
                    fetch(loaded, x[token])

    @cl.compute
    def compute():
        with table.wait() as sizes:
            for expert in range(4):
                if sizes[expert] > 0:
                    total_of(loaded, sizes[expert], summed)

    @cl.datamovement
    def write():
        for expert in range(4):
            if counts[me, expert] > 0:
                drain(summed, out[me, expert])


@counted(2)
def counts_what_it_computes(counts, x, out):
    (first, loaded, doubled), (back, onward) = rings(3), (cl.CircularBuffer((1,), cl.int32) for _ in range(2))

    @cl.datamovement
    def read():
        fetch(first, x[cl.core()[1]])
        for i in range(hear(back)):
            fetch(loaded, x[i])

    @cl.compute
    def compute():
        with first.wait() as scores:
            n = cl.cast((scores > 3).sum(), cl.int32)
        tell(back, n)
        with onward.reserve() as slot:
            slot.store(n)
        for _ in range(n):
            double(loaded, doubled)

    @cl.datamovement
    def write():
        for i in range(hear(onward)):
            drain(doubled, out[cl.core()[1], i])


@counted(2)
def streams_until_a_sentinel(counts, x, out):
    (loaded, summed), more = rings(2), cl.CircularBuffer((1,), cl.int32)

    @cl.datamovement
    def read():
        for i in range(counts[0, cl.core()[1]]):
            if counts[1, i] > 0:
                tell(more, 1)
                fetch(loaded, x[i])
        tell(more, 0)

    @cl.compute
    def compute():
        total = cl.zeros(ROW)
        while hear(more):
            with loaded.wait() as block:
                total = total + block
        with summed.reserve() as slot:
            slot.store(total)

    @cl.datamovement
    def write():
        drain(summed, out[cl.core()[1], 0])


@counted(2)
def prefetches(counts, x, out):
    loaded, summed = rings(2)

    @cl.datamovement
    def read():
        n = counts[0, cl.core()[1]]
        if n > 0:
            fetch(loaded, x[0])
        for i in range(n):
            if i + 1 < n:
                fetch(loaded, x[i + 1])

    @cl.compute
    def compute():
        total_of(loaded, counts[0, cl.core()[1]], summed)

    @cl.datamovement
    def write():
        drain(summed, out[cl.core()[1], 0])


@counted(2)
def gathers_pages_into_one_slot(counts, x, out):
    pages = cl.CircularBuffer((8, 4), cl.float32)

    @cl.datamovement
    def move():
        with pages.reserve() as slot:
            cl.copy(x[0:8], slot).wait()
            copies = cl.Transfers()
            for i in range(min(counts[0, cl.core()[1]], 8)):
                copies.add(cl.copy(x[counts[1, i]], slot[i]))
            copies.wait()
        drain(pages, out[cl.core()[1]])


def summing(out, loaded, control):
    (summed,) = rings(1)

    @cl.compute
    def compute():
        total_of(loaded, hear(control), summed)

    @cl.datamovement
    def write():
        drain(summed, out[cl.core()[1], 0])


@counted(3)
def multicasts_its_count(counts, x, out):
    (loaded,), control = rings(1), cl.CircularBuffer((1,), cl.int32)
    ready, sent, me, others = cl.Semaphore(), cl.Semaphore(), cl.core()[1], (0, range(1, 3))

    def broadcast(source, slot):
        if me == 0:
            cl.copy(source, slot).wait()
            ready.wait(2, reset=0)
            cl.copy(slot, slot, to=others).wait()
            sent.set(1, to=others)
        else:
            ready.increment(to=(0, 0))
            sent.wait(1, reset=0)

    @cl.datamovement
    def read():
        with control.reserve() as slot:
            broadcast(counts[0, 0:1], slot)
            n = slot[0]
        for i in range(n):
            with loaded.reserve() as slot:
                broadcast(x[i], slot)

    summing(out, loaded, control)


@counted(3)
def shares_its_loads(counts, x, out):
    (loaded,), control = rings(1), cl.CircularBuffer((1,), cl.int32)

    @cl.datamovement
    def read():
        with control.reserve() as slot:
            cl.shared_load(counts[0, 0:1], slot, "row")
        for i in range(counts[0, 0]):
            with loaded.reserve() as slot:
                cl.shared_load(x[counts[1, i]], slot, "row")

    summing(out, loaded, control)


@counted(4)
def sends_counts_to_a_root(counts, x, out):
    (loaded,), pipe, me = rings(1), cl.Pipe(), cl.core()[1]

    @cl.datamovement
    def move():
        count, block = cl.empty((1,), cl.int32), cl.empty(ROW)
        if me:
            count[0] = counts[0, me]
            pipe.send(count, to=(0, 0)).wait()
            for i in range(count[0]):
                cl.copy(x[i], block).wait()
                pipe.send(block, to=(0, 0)).wait()
        else:
            for worker in range(1, 4):
                pipe.receive(count, sender=(0, worker)).wait()
                for i in range(count[0]):
                    with loaded.reserve() as slot:
                        pipe.receive(slot, sender=(0, worker)).wait()
                    drain(loaded, out[worker, i])


@counted(4)
def routes_tokens_to_experts(counts, x, out):
    (arrived, doubled), pipe, me = rings(2), cl.Pipe(), cl.core()[1]

    def expert_of(token):
        return 1 + counts[1, token] % 3

    @cl.datamovement
    def route():
        block = cl.empty(ROW)
        for token in range(counts[0, 0]):
            if me == 0:
                cl.copy(x[token], block).wait()
                pipe.send(block, to=(0, expert_of(token))).wait()
            elif expert_of(token) == me:
                with arrived.reserve() as slot:
                    pipe.receive(slot, sender=(0, 0)).wait()

    @cl.compute
    def compute():
        for token in range(counts[0, 0]):
            if expert_of(token) == me:
                double(arrived, doubled)

    @cl.datamovement
    def write():
        for token in range(counts[0, 0]):
            if expert_of(token) == me:
                drain(doubled, out[me, token])


@counted(2)
def counts_upwards(counts, x, out):
    (loaded,), free, filled, me = rings(1), cl.Semaphore(), cl.Semaphore(), cl.core()[1]

    @cl.datamovement
    def move():
        done = 0
        for batch in range(counts[0, 0]):
            for i in range(counts[1, batch]):
                done += 1
                with loaded.reserve() as slot:
                    if me == 0:
                        cl.copy(x[i], slot).wait()
                        free.wait_at_least(done)
                        cl.copy(slot, slot, to=(0, 1)).wait()
                        filled.increment(to=(0, 1))
                    else:
                        free.increment(to=(0, 0))
                        filled.wait_at_least(done)
                drain(loaded, out[me, i])


@counted(3)
def meets_at_barriers(counts, x, out):
    arrived, me = cl.Semaphore(), cl.core()[1]

    @cl.datamovement
    def move():
        for step in range(counts[0, 0]):
            out[me, 0, 0] = x[step, me]
            arrived.increment(to=(0, range(3)))
            arrived.wait_at_least(6 * step + 3)
            out[me, 1, 0] = out[(me + 1) % 3, 0, 0]
            arrived.increment(to=(0, range(3)))
            arrived.wait_at_least(6 * step + 6)


@counted(4)
def reduces_sums_of_its_own_length(counts, x, out):
    (loaded, summed), pipe, me = rings(2), cl.Pipe(), cl.core()[1]

    @cl.datamovement
    def read():
        for i in range(counts[0, me]):
            fetch(loaded, x[i])

    @cl.compute
    def compute():
        total_of(loaded, counts[0, me], summed)

    @cl.datamovement
    def write():
        block = cl.empty(ROW)
        with summed.wait() as total:
            sending = pipe.send(total, to=(0, 0))
            if me == 0:
                for core in range(4):
                    pipe.receive(block, sender=(0, core)).wait()
                    cl.copy(block, out[core, 0]).wait()
            sending.wait()


@counted(3)
def gathers_into_a_root(counts, x, out):
    parts, me = cl.CircularBuffer((3, 4), cl.float32, 3), cl.core()[1]
    free, filled = cl.Semaphore(), cl.Semaphore()

    @cl.datamovement
    def work():
        block = cl.empty(ROW)
        for i in range(counts[0, 0]):
            cl.copy(x[i + me], block).wait()
            free.wait(1, reset=0)
            cl.copy(block, parts.remote(i)[me], to=(0, 0)).wait()
            filled.increment(to=(0, 0))

    @cl.datamovement
    def collect():
        if me == 0:
            for i in range(counts[0, 0]):
                with parts.reserve():
                    free.set(1, to=(0, range(3)))
                    filled.wait(3, reset=0)
                drain(parts, out[i, 0:3])
