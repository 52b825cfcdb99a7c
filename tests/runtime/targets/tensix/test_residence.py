"""Tensors and code that stay on the chip between calls, and the chip's own count of what it moves."""

import os
import random
import signal
from itertools import combinations

import numpy as np
import pytest
from wormhole_harness import BF16, CHIP, TARGET, example, needs_libttsim, normal

import corelane as cl
import corelane.tile as T
from corelane.runtime.driver.session import Settings, session
from corelane.runtime.targets.tensix import board
from corelane.runtime.targets.tensix.arenas import Arena, Room

EVERYWHERE = cl.placement.replicated(local=True)


@cl.kernel(grid=(1, 1))
def add(x, out, amount, times: cl.int64 = 1, block=(32, 32)):
    loaded, done = cl.CircularBuffer(block, x.dtype), cl.CircularBuffer(block, x.dtype)
    blocks = cl.distribute(x, block)

    @cl.datamovement
    def move():
        assert times > 0
        for i, j in blocks:
            with loaded.reserve() as slot:
                for _ in range(times):
                    cl.copy(x.block(i, j), slot).wait()
            with done.wait() as slot:
                cl.copy(slot, out.block(i, j)).wait()

    @cl.compute
    def compute():
        for _ in blocks:
            with loaded.wait() as slot, done.reserve() as result:
                result.store(slot + amount)


def ramp(*shape):
    return (np.arange(np.prod(shape)) % 50).reshape(shape).astype(BF16)


@needs_libttsim
@pytest.mark.slow
def test_the_examples_second_call_moves_only_its_input_and_output():
    with session(defaults=Settings(TARGET)):
        traffic, x, out = example("resident_layer")["main"]()
    assert (traffic.dram_read, traffic.dram_written, traffic.code) == (x.nbytes, out.nbytes, 0)
    # `out` goes up too, since a kernel may leave some of it as it was. Each has one more page, of padding.
    assert (traffic.to_device, traffic.from_device) == (x.nbytes + out.nbytes + 2 * 2048, out.nbytes)


def test_tensors_and_code_stay_and_the_count_is_of_what_ran():
    values = ramp(32, 32)
    x, y = cl.to_device(values, TARGET), cl.to_device(0 * values, TARGET)
    with cl.device_traffic() as first:
        add(x, y, 21)
        add(y, x, 22)
    with cl.device_traffic() as second:
        add(x, y, 21, times=3)
        add(y, y, 22)
    assert first.code > 0 and vars(second) == {**vars(first), "dram_read": 4 * 2048, "code": 0}
    assert (first.dram_read, first.dram_written, first.to_device, first.from_device) == (4096, 4096, 0, 0)
    np.testing.assert_array_equal(np.asarray(y), values + 86)


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "block"), [((35, 33), (32, 32)), ((2, 70), (1, 64))])
def test_ragged_tensors_with_the_cpus_and_on_another_grid(shape, block):
    values, out = ramp(*shape), np.zeros(shape, BF16)
    x, y = cl.to_device(0 * values, TARGET), cl.to_device(values, TARGET)
    x[...] = values
    add(x, y, 1, block=block)
    add.using(grid=(2, 1))(y, out, 1, block=block)
    np.testing.assert_array_equal(out, values + 2)


@pytest.mark.slow
def test_a_tile_program_returns_its_result_on_the_device():
    @T.jit
    def double(a):
        a: T.Tensor((40, 32), "float32")
        out = T.empty(a.shape, a.dtype)
        with T.Kernel(1):
            for i, j in T.Parallel(40, 32):
                out[i, j] = a[i, j] * 2
        return out

    result = double(double(cl.to_device(values := normal(40, 32), TARGET)))
    assert result.device == TARGET
    np.testing.assert_array_equal(np.asarray(result), 4 * values)


def test_a_full_l1_says_so_and_a_tensor_is_freed_with_its_object():
    def shards(value):
        return cl.to_device(cl.Shards(np.full((512, 800), value, BF16), EVERYWHERE, (1, 1)), TARGET)

    first = shards(1)
    with pytest.raises(cl.CapacityError, match=rf"does not fit in {CHIP.title}'s L1.*needs 819,200 bytes") as caught:
        shards(2)
    assert str(caught.value).startswith(__file__)
    with pytest.raises(cl.CapacityError, match=r"the shards that are there leave(.|\n)*bfloat16\[512, 800\]"):
        add.using(target=TARGET)(ramp(32, 32), ramp(32, 32), 1, block=(320, 320))
    assert (first.gather() == 1).all()
    del first, caught
    assert (shards(3)[0, 0] == 3).all()


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["killed", "assert"])
def test_tensors_are_lost_with_their_device(cause):
    x = cl.to_device(ramp(32, 32), TARGET)
    if cause == "killed":
        child = board._board.device._child
        os.kill(child.pid, signal.SIGKILL)
        child.wait()
    else:
        with pytest.raises(cl.DeviceError, match="assert"):
            add.using(check=False)(x, x, 1, times=0)
    fresh = cl.to_device(ramp(32, 32), TARGET)
    for use in (np.asarray, lambda lost: add(lost, fresh, 1), lambda lost: lost.__setitem__(..., 0)):
        with pytest.raises(cl.DeviceError, match="is lost"):
            use(x)
    del x  # which must not free the address that `fresh` now has
    other = cl.to_device(0 * ramp(32, 32), TARGET)
    np.testing.assert_array_equal(np.asarray(fresh), ramp(32, 32) + np.asarray(other))


def test_what_cannot_be_done_with_a_device_tensor():
    x = cl.to_device(ramp(32, 32), TARGET)
    for use, words in [
        (lambda: x[3], "has no views"),
        (lambda: x.__setitem__(..., np.zeros(5)), "cannot put float64"),
        (lambda: add.using(target="host")(x, x, 1), f"cannot reach tensors on {TARGET}"),
        (lambda: cl.to_device(np.zeros(3), TARGET), "has no float64"),
        (lambda: cl.to_device([1, 2], TARGET), "not a NumPy, torch or DLPack tensor"),
        (lambda: cl.to_device(np.zeros(3), "cuda"), "Use torch's"),
        (lambda: example("resident_layer")["rms_norm"](x, ramp(32), x[...]), "is whole"),
    ]:
        with pytest.raises(cl.ArgumentError, match=words) as caught:
            use()
        assert str(caught.value).startswith(__file__)
    assert cl.check(add, x, x, 1).status == "proved"


@pytest.mark.parametrize("seed", range(5))
def test_an_arena_gives_out_no_byte_twice_and_takes_all_back(seed):
    rng, arena, live = random.Random(seed), Arena(640, 6400, downwards=bool(seed % 2)), {}
    for _ in range(200):
        if live and rng.random() < 0.45:
            arena.free(start := rng.choice(list(live)))
            del live[start]
        elif (start := arena.allocate(size := rng.randint(1, 900))) is not None:
            live[start] = range(start, start + size)
        assert all(x.start >= 640 and x.stop <= 6400 and x.start % 64 == 0 for x in live.values())
        assert not any(max(a.start, b.start) < min(a.stop, b.stop) for a, b in combinations(live.values(), 2))
    for start in live:
        arena.free(start)
    assert arena.allocate(6400 - 640) == 640


def test_code_that_was_pushed_out_is_written_again():
    room, here, both = Room(0, 100), {(0, 0)}, {(0, 0), (0, 1)}
    steps = [("a", 60, here), ("b", 40, here), ("a", 60, both), ("c", 10, here), ("b", 40, here), ("a", 60, here)]
    assert [room.place(*step) for step in steps] == [
        (0, here),
        (60, here),
        (0, {(0, 1)}),
        (0, here),
        (60, set()),
        (10, here),
    ]
