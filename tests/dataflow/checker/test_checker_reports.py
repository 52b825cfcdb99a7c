"""Faults that authors of mesh kernels have reported, each written in our language, with the message that it gets."""

import inspect
import re

import numpy as np
import pytest

import corelane as cl

BLOCK = (4, 4)


def tensors(shape=(16, 4)):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape), np.full(shape, -1, np.float32)


def refused(kernel, error, *phrases, shape=(16, 4)):
    """The message starts at the line marked `here`, names the line marked `and here`, and nothing is written."""
    x, out = tensors(shape)
    with pytest.raises(error) as caught:
        kernel(x, out)
    message, (source, first) = str(caught.value), inspect.getsourcelines(kernel.__wrapped__)
    lines = {text.partition("# ")[2].strip(): n for n, text in enumerate(source, first)}
    assert re.match(rf".*test_checker_reports.py:{lines['here']}: ", message), message
    assert "and here" not in lines or f"test_checker_reports.py:{lines['and here']}" in message, message
    assert all(phrase in message for phrase in phrases), message
    assert (out == -1).all() and (x == tensors(shape)[0]).all()


def test_a_staging_block_is_pushed_and_never_popped():
    @cl.kernel(grid=(2, 2))
    def staged(x, out):
        stage = cl.CircularBuffer(BLOCK, cl.float32)

        @cl.datamovement
        def move():
            for i in range(3):
                with stage.reserve() as block:  # here
                    cl.copy(x.block(i, 0), block).wait()

    text = "`move` on cores (0:2, 0:2) waits for a free slot in `stage`, which has 2"
    refused(staged, cl.DeadlockError, text, "2 reserved so far, 2 pushed, 0 popped, and no more pops will come")


def test_pops_that_come_after_later_waits():
    """Here each wait binds a block of its own, so late pops can only exhaust the ring."""

    @cl.kernel(grid=(1, 1))
    def late(x, out):
        blocks = cl.CircularBuffer(BLOCK, cl.float32)

        @cl.datamovement
        def read():
            for i in range(3):
                with blocks.reserve() as block:  # here
                    cl.copy(x.block(i, 0), block).wait()

        @cl.datamovement
        def write():
            for i in range(3):
                cl.copy(blocks.wait(), out.block(i, 0)).wait()  # and here
            for _ in range(3):
                blocks.pop()

    refused(
        late, cl.DeadlockError, "The cycle of waits", "waits for 3 blocks of `blocks`, and has had 2", "too shallow"
    )


def test_a_push_that_has_moved_into_the_second_pass():
    @cl.kernel(grid=(1, 1))
    def two_passes(x, out):
        inputs, sums = cl.CircularBuffer(BLOCK, cl.float32), cl.CircularBuffer(BLOCK, cl.float32)

        @cl.datamovement
        def move():
            with inputs.reserve() as block:
                cl.copy(x.block(0, 0), block).wait()
            with sums.wait() as block:  # here
                cl.copy(block, out.block(0, 0)).wait()
            with inputs.reserve() as block:
                cl.copy(x.block(1, 0), block).wait()

        @cl.compute
        def add():
            total = sums.reserve()
            with inputs.wait() as block:
                total.store(block)
            with inputs.wait() as block:  # and here
                sums.push()

    refused(two_passes, cl.DeadlockError, "waits for 2 blocks of `inputs`, and has had 1", "The cycle of waits")


def through(compute):
    """A kernel that passes one block through a function."""

    @cl.kernel(grid=(1, 1))
    def one_block(x, out):
        inputs, results = cl.CircularBuffer(BLOCK, cl.float32), cl.CircularBuffer(BLOCK, cl.float32)

        @cl.datamovement
        def move():
            with inputs.reserve() as block:
                cl.copy(x.block(0, 0), block).wait()
            with results.wait() as block:
                cl.copy(block, out.block(0, 0)).wait()

        @cl.compute
        def work():
            with inputs.wait() as block, results.reserve() as result:
                compute(block, result)

    return one_block


def test_accumulating_onto_a_slot_that_holds_nothing():
    def product(block, result):
        result += block @ block

    def reduction(block, result):
        cl.reduce("add", block, 0, out=result[0], accumulate=True)

    for compute in (product, reduction):
        x, out = tensors(BLOCK)
        with pytest.raises(cl.ProtocolError, match="a block of `results` is read before it is written"):
            through(compute)(x, out)
        assert (out == -1).all()


def test_a_store_before_accumulating_is_kept():
    def compute(block, result):
        result.store(block)
        for _ in range(2):
            result += block @ block

    x, out = tensors(BLOCK)
    through(compute)(x, out)
    np.testing.assert_array_equal(out, x + 2 * x @ x)


def test_a_product_larger_than_its_reservation():
    def compute(block, result):
        result[:2, :2].store(block[:, :2] @ block[:2])

    with pytest.raises(cl.ProtocolError, match=r"cannot store .*\(4, 4\).* into a block of shape \(2, 2\)"):
        through(compute)(*tensors(BLOCK))


def test_a_broadcast_of_elements_that_hold_no_result():
    def compute(block, result):
        total = cl.empty(BLOCK)
        total[0, 0] = block.sum()
        result.store(block / total[:1])

    with pytest.warns(cl.KernelWarning, match="is read where nothing has written it"):
        through(compute)(*tensors(BLOCK))


def test_a_count_that_differs_from_the_rectangle():
    @cl.kernel(grid=(2, 3))
    def gather(x, out):
        arrived = cl.Semaphore()

        @cl.datamovement
        def meet():
            row, column = cl.core()
            if row * 3 + column < 4:
                arrived.increment(to=(0, 0))
            if (row, column) == (0, 0):
                arrived.wait(2 * 3)  # here

    refused(gather, cl.DeadlockError, "`meet` on core (0, 0) waits for 6 on `arrived`, will only ever get 4")


def test_a_multicast_to_no_cores():
    @cl.kernel(grid=(1, 1))
    def alone(x, out):
        blocks = cl.CircularBuffer(BLOCK, cl.float32)

        @cl.datamovement
        def share():
            with blocks.reserve() as block:
                cl.copy(x.block(0, 0), block).wait()
                cl.copy(block, block, to=(0, range(1, cl.grid_shape()[1]))).wait()  # here

    refused(alone, cl.ProtocolError, "multicast to nobody: its rectangle has 1 x 0 cores")


def test_a_wait_for_equality_on_a_rising_count():
    @cl.kernel(grid=(1, 2))
    def rising(x, out):
        count, go = cl.Semaphore(), cl.Semaphore()

        @cl.datamovement
        def step():
            if cl.core()[1] == 0:  # in the order that is stepped first, both waits see their values
                go.increment(to=(0, 1))
                count.wait(1)  # here
                count.wait(2)
            else:
                count.increment(to=(0, 0))
                go.wait(1)
                count.increment(to=(0, 0))

    refused(rising, cl.DeadlockError, "waits for 1 on `count`, but can miss that value: the counter has gone on to 2")


def test_semaphore_multicasts_back_to_back():
    @cl.kernel(grid=(1, 3))
    def hasty(x, out):
        flag = cl.Semaphore()

        @cl.datamovement
        def step():
            for _ in range(2):
                if cl.core()[1] == 0:
                    flag.set(1, to=(0, range(1, 3)))  # and here
                else:
                    flag.wait(1, reset=0)  # here

    refused(hasty, cl.RaceError, "race on `flag` of core (0, 1)", "sets it to 0", "sets it to 1")


def test_block_counts_do_not_wrap_at_sixteen_bits():
    @cl.kernel(grid=(1, 1))
    def long(x, out):
        numbers = cl.CircularBuffer((1,), cl.int64, depth=3)

        @cl.datamovement
        def count():
            for n in range(70_000):
                with numbers.reserve() as number:
                    number[0] = n

        @cl.datamovement
        def add():
            total = 0
            for _ in range(70_000):
                with numbers.wait() as number:
                    total += number[0]
            out[0] = total

    out = np.zeros(1, np.int64)
    long(out.copy(), out)
    assert out[0] == sum(range(70_000))


def test_two_programs_pop_one_buffer():
    @cl.kernel(grid=(1, 1))
    def greedy(x, out):
        blocks = cl.CircularBuffer(BLOCK, cl.float32)

        @cl.datamovement
        def move():
            with blocks.reserve() as block:
                cl.copy(x.block(0, 0), block).wait()
            with blocks.wait() as block:  # and here
                cl.copy(block, out.block(0, 0)).wait()

        @cl.compute
        def peek():
            blocks.pop()  # here

    refused(greedy, cl.ProtocolError, "`blocks` has two consumers on core (0, 0): `peek` here, and `move` at")


def test_cores_that_walk_the_blocks_in_different_orders():
    """A shared load names its source on every core. With raw copies, this is a wrong program that no check can see."""

    @cl.kernel(grid=(1, 2))
    def crossed(x, out):
        blocks = cl.CircularBuffer(BLOCK, cl.float32, depth=4)

        @cl.datamovement
        def read():
            for n in range(4):
                i = n if cl.core()[1] == 0 else n % 2 * 2 + n // 2
                with blocks.reserve() as block:
                    cl.shared_load(x.block(i, 0), block, across="row")  # here

    refused(crossed, cl.ProtocolError, "the cores of a shared load disagree", "`x` at [8, 0]", "`x` at [4, 0]")


def test_buffers_sized_by_a_long_row():
    @cl.kernel(grid=(1, 1), mesh="wormhole")
    def wide(x, out):
        rows = cl.CircularBuffer((32, x.shape[1]), cl.float32)  # here

        @cl.datamovement
        def read():
            with rows.reserve() as block:
                cl.copy(x.block(0, 0), block).wait()

    refused(wide, cl.CapacityError, "the buffers need 8,192,000 bytes", shape=(1, 32_000))


def relay(credit_first=False, push_first=False, handshake=True):
    """Core 0 sends a block to core 1, which writes it out."""

    @cl.kernel(grid=(1, 2))
    def relay(x, out):
        blocks, ready, sent = cl.CircularBuffer(BLOCK, cl.float32), cl.Semaphore(), cl.Semaphore()

        @cl.datamovement
        def move():
            with blocks.reserve() as block:
                if cl.core()[1] == 0:
                    load = cl.copy(x.block(0, 0), block)
                    if not push_first:
                        load.wait()
                    if handshake:
                        ready.wait(1)
                    copy = cl.copy(block, block, to=(0, 1))
                    if credit_first:
                        sent.set(1, to=(0, 1))
                    copy.wait()
                    load.wait()
                    if not credit_first:
                        sent.set(1, to=(0, 1))
                else:
                    ready.increment(to=(0, 0))
                    sent.wait(1)
            with blocks.wait() as block:
                if cl.core()[1] == 1:
                    cl.copy(block, out.block(0, 0)).wait()

    return relay


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"credit_first": True}, r"pushes a block that a transfer may still be using(.|\n)*wait for its copy and then"),
        ({"push_first": True}, r"starts a copy that reads block\[0:4, 0:4\](.|\n)*has not been waited for"),
        ({"handshake": False}, r"race on `blocks` of core \(0, 1\).*copies into slot 0, which that core has not"),
    ],
)
def test_credits_before_data_and_reads_before_their_wait(fault, message):
    x, out = tensors(BLOCK)
    with pytest.raises(cl.RaceError, match=message):
        relay(**fault)(x, out)
    assert (out == -1).all()
    relay()(x, out)
    assert (out == x).all()


# What the vendor's simulator lets through.


def test_four_cores_write_one_block():
    @cl.kernel(grid=(2, 2))
    def clash(x, out):
        @cl.datamovement
        def move():
            block = cl.empty(BLOCK)
            cl.copy(x.block(cl.core()[0], 0), block).wait()
            cl.copy(block, out.block(0, 0)).wait()  # here

    refused(clash, cl.RaceError, "race on `out`: `move` on core (0, 1) starts a copy that writes out[0:4, 0:4]")


def test_one_core_reads_what_another_writes():
    @cl.kernel(grid=(1, 2))
    def peek(x, out):
        @cl.datamovement
        def move():
            if cl.core()[1] == 0:
                out[5, 1] = 1  # and here
            else:
                cl.copy(out.block(1, 0), cl.empty(BLOCK)).wait()  # here

    refused(peek, cl.RaceError, "reads out[4:8, 0:4]", "`move` on core (0, 0) writes out[5, 1]", "Nothing orders")


def test_both_cores_send_before_they_receive():
    @cl.kernel(grid=(1, 2))
    def polite(x, out):
        pipe = cl.Pipe()

        @cl.datamovement
        def swap():
            block, other = cl.empty(BLOCK), (0, 1 - cl.core()[1])
            cl.copy(x.block(0, 0), block).wait()
            pipe.send(block, to=other).wait()  # here
            pipe.receive(block, sender=other).wait()

    refused(
        polite, cl.DeadlockError, "waits for core (0, 1) to receive from `pipe`", "likewise on all of cores (0, 0:2)"
    )


def test_a_send_that_nobody_receives():
    @cl.kernel(grid=(1, 2))
    def unheard(x, out):
        pipe = cl.Pipe()

        @cl.datamovement
        def send():
            block = cl.empty(BLOCK)
            cl.copy(x.block(0, 0), block).wait()
            if cl.core()[1] == 0:
                pipe.send(block, to=(0, 1)).wait()  # here

    refused(unheard, cl.ProtocolError, "sends a block through `pipe` that core (0, 1) never receives")


def test_a_tail_that_is_skipped_and_a_block_that_is_left():
    @cl.kernel(grid=(1, 1))
    def short(x, out):
        blocks = cl.CircularBuffer(BLOCK, cl.float32)

        @cl.datamovement
        def read():
            for i in range(cl.cdiv(x.shape[0], 4)):
                with blocks.reserve() as block:
                    cl.copy(x.block(i, 0), block).wait()

        @cl.datamovement
        def write():
            for i in range(x.shape[0] // 4):
                with blocks.wait() as block:
                    cl.copy(block, out.block(i, 0)).wait()

    with pytest.warns(cl.KernelWarning) as caught:
        short(*tensors((15, 4)))
    left, tail = (str(warning.message) for warning in caught)
    assert "1 block pushed to `blocks` on core (0, 0) will never be popped" in left
    assert "`out` is written only in part: nothing writes out[12, 0], and 12 of its 60 elements" in tail
