"""The data movers, against the interpreter."""

import numpy as np
import pytest
from blockwise import poisoned
from channel_kernels import CASES, arguments
from wormhole_harness import BF16, HAS_LIBTTSIM, TARGET, large, normal

import corelane as cl


def on_both(kernel, *arguments):
    results = []
    for target in (TARGET, "interpreter"):
        copies = [x.copy() if isinstance(x, np.ndarray) else x for x in arguments]
        kernel.using(target=target)(*copies)
        results.append([x.astype(np.float64) for x in copies if isinstance(x, np.ndarray)])
    for got, want in zip(*results, strict=True):
        np.testing.assert_array_equal(got, want)


@cl.kernel(grid=(1, 1))
def window(x, out, r: cl.int64, c: cl.int64, s: cl.int64, t: cl.int64, shape, pad=None):
    @cl.datamovement
    def move():
        block = cl.empty(shape, x.dtype)
        cl.copy(x[r : r + shape[0], c : c + shape[1]], block, pad=pad).wait()
        cl.copy(block, out[s : s + shape[0], t : t + shape[1]]).wait()


@pytest.mark.parametrize("dtype", [BF16, *map(large, (np.float32, np.int64, np.bool_))])
@pytest.mark.parametrize("shape", [(3, 21), large((64, 32)), large((40, 70)), large((1, 90)), large((50, 1))])
def test_copies_from_and_to_anywhere(shape, dtype):
    rng, x = np.random.default_rng(0), (normal(70, 75) * 9).astype(dtype)
    corners = [(69, 60, 1, 7), (32, 64, 32, 32)]
    if HAS_LIBTTSIM:
        corners += [(0, 0, 0, 0), (96, 0, 0, 0), *rng.integers(0, 72, (4, 4)).tolist()]
    for corner in corners:
        on_both(window, x, poisoned((66, 50), dtype), *corner, shape, 1)


@cl.kernel(grid=(1, 1))
def into_part(x, out, r: cl.int64, c: cl.int64, left: cl.int64):
    @cl.datamovement
    def move():
        block = cl.full(out.shape, 5, x.dtype)
        cl.copy(x.at(0, r, c), block[:, 3:-1, left : left + 19], pad=2).wait()
        cl.copy(block, out).wait()


@pytest.mark.parametrize("dtype", [BF16, large(np.float32)])
def test_shifted_reads_fill_only_their_part(dtype):
    rng, x = np.random.default_rng(0), (normal(2, 35, 37) * 9).astype(dtype)
    for place in [(-2, -3, 14), *rng.integers((-20, -20, 0), (36, 38, 22), (12 * HAS_LIBTTSIM, 3)).tolist()]:
        on_both(into_part, x, poisoned((3, 22, 40), dtype), *place)


@cl.kernel(grid=(1, 1))
def rows_anywhere(x, out, r: cl.int64, s: cl.int64, t: cl.int64, height, column):
    @cl.datamovement
    def move():
        frame, part = cl.empty((height + 5, 48), x.dtype), cl.empty((height, 48), x.dtype)
        cl.copy(x.at(r, column), frame, pad=1).wait()
        cl.copy(frame[s : s + height], part).wait()
        cl.copy(part, out.at(t, 16)).wait()


@pytest.mark.parametrize("dtype", [BF16, *map(large, (np.float32, np.int64))])
@pytest.mark.parametrize(("height", "column"), [(13, 16), large(64, 0), large(35, -16), large(32, 48)])
def test_copies_whose_rows_alone_are_out_of_line(height, column, dtype):
    rng, x = np.random.default_rng(0), (normal(70, 80) * 9).astype(dtype)
    places = [(-3, 1, 55)]
    if HAS_LIBTTSIM:
        places += [(0, 0, 0), (60, 5, -2), *rng.integers(0, (72, 6, 50), (3, 3)).tolist()]
    for place in places:
        on_both(rows_anywhere, x, poisoned((66, 48), dtype), *place, height, column)


def test_two_pads_and_a_write_leave_the_padding_alone():
    @cl.kernel(grid=(1, 1))
    def pads(x, out):
        @cl.datamovement
        def move():
            block = cl.empty((32, 32), x.dtype)
            for n, pad in cl.unroll(enumerate((5, -np.inf, 5))):
                cl.copy(x.block(0, 0), block, pad=pad).wait()
                cl.copy(block, out.block(n, 0)).wait()
                cl.copy(block, x.block(0, 0)).wait()

    on_both(pads, normal(31, 3, dtype=BF16), poisoned((96, 32), BF16))


def test_a_block_across_the_middle_axes_of_a_strided_tensor():
    @cl.kernel(grid=(1, 2))
    def heads(x, out):
        @cl.datamovement
        def move():
            block, head = cl.empty((32, 64), x.dtype), cl.core()[1]
            cl.copy(x[1, 32:64, head, :], block).wait()
            cl.copy(block, out[head]).wait()

    x, out = normal(2, 64, 2, 128)[..., ::2], poisoned((64, 32, 2), np.float32).T
    heads.using(target=TARGET)(x, out)
    np.testing.assert_array_equal(out, x[1, 32:].transpose(1, 0, 2))


def test_single_elements_and_two_launches():
    @cl.kernel(grid=(1, 2))
    def permute(x, order, middle, out, scale: cl.float32):
        @cl.datamovement
        def gather():
            for n in range(cl.core()[1], 5, 2):
                middle[n] = x.get(order[n], pad=-1)

        cl.next_launch(grid=(1, 1))

        @cl.datamovement
        def reverse():
            for n in range(5):
                out[n] = middle[4 - n] * scale

    on_both(permute, normal(9), np.int64([8, 0, 11, 3, -2]), *(poisoned(5, np.float32) for _ in range(2)), 0.3)


def test_a_tensor_may_be_passed_twice_but_not_overlap():
    x = normal(32, 64)
    want = np.tile(x[:, :32], 2)
    window.using(target=TARGET)(x, x, 0, 0, 0, 32, (32, 32))
    np.testing.assert_array_equal(x, want)
    with pytest.raises(cl.ArgumentError, match="`x` and `out` overlap in part"):
        window.using(target=TARGET, check=False)(x[:, :40], x[:, 24:], 0, 0, 0, 8, (32, 16))


QUICK = ("sends ahead", "shared rows")


@pytest.mark.parametrize("name", [name if name in QUICK else large(name) for name in CASES])
def test_channels(name):
    kernel, grid = CASES[name]
    on_both(kernel, *arguments(grid))


@cl.kernel(grid=(1, 2), target=TARGET, check=False)
def unanswered(x, count: cl.int64, room):
    pipe = cl.Pipe()

    @cl.datamovement
    def move():
        transfers = cl.Transfers()
        if cl.core()[1] == 0:
            block = cl.empty(4, x.dtype)
            for _ in range(count):
                transfers.add(pipe.send(block, to=(0, 1)))
        elif room:
            pipe.receive(cl.empty(room, x.dtype), sender=(0, 0)).wait()
        transfers.wait()


def test_the_faults_of_pipes_have_their_own_errors(monkeypatch):
    monkeypatch.setattr("corelane.codegen.tensix.pipes.MOST_IN_FLIGHT", 2)
    monkeypatch.setattr("corelane.runtime.targets.tensix.monitor._STILL_CLOCKS", 500)
    x = normal(4)
    with pytest.raises(cl.DeadlockError, match=r"the other end of a transfer through a pipe\n\s+transfers.wait"):
        unanswered(x, 2, 0)
    with pytest.raises(cl.CapacityError, match=r"(?s)no room to start a transfer.*pipe.send"):
        unanswered(x, 3, 0)
    with pytest.raises(cl.ProtocolError, match=r"sends float32 of shape \(4,\), but its receiver takes .* \(5,\)"):
        unanswered(x, 1, 5)


def test_a_send_to_a_rectangle_that_is_ready_is_one_multicast(monkeypatch):
    monkeypatch.setattr("corelane.codegen.tensix.pipes._Server._send", lambda *_: None)  # single sends move nothing

    @cl.kernel(grid=(1, 3))
    def spread(x, out):
        pipe, column = cl.Pipe(), cl.core()[1]

        @cl.datamovement
        def move():
            block = cl.empty(4, x.dtype)
            if column == 0:
                cl.copy(x, block).wait()
                pipe.send(block, to=(0, range(1, 3))).wait()
            else:
                pipe.receive(block, sender=(0, 0)).wait()
            cl.copy(block, out[column]).wait()

    on_both(spread, normal(4), poisoned((3, 4), np.float32))


def test_whole_tiles_with_pads_that_round_to_one_float():
    @cl.kernel(grid=(1, 1))
    def pads(x, out):
        @cl.datamovement
        def move():
            block = cl.empty((32, 32), x.dtype)
            for n in cl.unroll(range(2)):
                cl.copy(x.block(0, 0), block, pad=2**60 + n).wait()
                cl.copy(block[31, 30:], out[n]).wait()

    out = np.zeros((2, 2), np.int64)
    pads.using(target=TARGET)(np.ones((1, 1), np.int64), out)
    assert out.tolist() == [[2**60] * 2, [2**60 + 1] * 2]
