"""Launching on the host: what stops a launch, and who may start one. The checker is off, so that the host is tested."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from blockwise import poisoned

import corelane as cl
from examples.elementwise import multiply_add
from examples.matmul_semaphores import matmul


def multiplies_right(seed=0):
    a, b = np.random.default_rng(seed).integers(-3, 4, (2, 300, 300)).astype(np.float32)
    out = poisoned(a.shape, a.dtype)
    matmul(a, b, out, 64, 64, 64)
    return np.array_equal(out, np.einsum("ik,kj->ij", a, b))


def test_a_deadlock_lists_each_blocked_program():
    @cl.kernel(grid=(2, 3), check=False)
    def stuck():
        blocks, arrived = cl.CircularBuffer((4,), cl.int32), cl.Semaphore()

        @cl.datamovement
        def signal_once():
            arrived.increment(to=(cl.core()[0], 0))
            arrived.wait(5)

        @cl.compute
        def starve():
            blocks.wait()

    with pytest.raises(cl.DeadlockError) as caught:
        stuck()
    text = str(caught.value)
    assert "`signal_once` on core (0, 0) waits for `arrived` to equal 5, and it is 3" in text
    assert "`starve` on cores (0:2, 0:3) waits for block 1 of `blocks`" in text
    assert "arrived.wait(5)" in text and "blocks.wait()" in text
    assert multiplies_right()


@pytest.mark.parametrize("inside_a_map", [False, True])
def test_ctrl_c_stops_an_endless_kernel(inside_a_map):
    @cl.kernel(grid=(2, 2), check=False)
    def spin(flags):
        def forever(i):
            while flags[i] == 0:
                flags[i + 2] += 1

        @cl.compute
        def compute():
            for i in cl.parallel(2) if inside_a_map else range(1):
                forever(i)

    spin(np.ones(4, np.int64))  # compiles it
    flags = np.zeros(4, np.int64)

    def interrupt():
        while not flags[2]:  # this thread runs only because the launch has let go of the GIL
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            spin(flags)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert multiplies_right()


def test_a_core_that_spins_on_a_tensor_lets_the_others_run():
    @cl.kernel(grid=(1, 4), check=False, threads=1)
    def relay(iteration):
        @cl.datamovement
        def wait_for_my_turn():
            while cl.atomic("add", iteration, 0, 0) != 3 - cl.core()[1]:
                pass
            cl.atomic("add", iteration, 0, 1)

    iteration = np.zeros(1, np.int32)
    relay(iteration)
    assert iteration[0] == 4


def test_launches_from_several_threads():
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(multiplies_right, range(12)))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_launch_after_a_fork():
    assert multiplies_right()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(multiplies_right, [1]).get(timeout=120)


@pytest.mark.parametrize("check", [False, True])
def test_a_core_outside_the_grid(check):
    @cl.kernel(grid=(2, 2), check=check)
    def overshoot():
        flag = cl.Semaphore()

        @cl.datamovement
        def poke():
            row, column = cl.core()
            flag.increment(to=(row, column + 1))

    with pytest.raises(cl.BoundsError, match=r"flag\.increment"):
        overshoot()


def test_a_pop_without_a_wait():
    @cl.kernel(grid=(1, 1), check=False)
    def hasty():
        ring = cl.CircularBuffer((1,), cl.int32)

        @cl.compute
        def compute():
            ring.pop()

    with pytest.raises(cl.ProtocolError, match="pops `ring` with no block"):
        hasty()


@cl.kernel(check=False)
def share_rows(x, out, received=4):
    (_, columns), (row, column) = cl.grid_shape(), cl.core()
    pipe, ring = cl.Pipe(), cl.CircularBuffer((4,), x.dtype)

    @cl.datamovement
    def read():
        for i in range(3):
            with ring.reserve() as slot:
                if column == 0:
                    cl.copy(x.block(row, i), slot).wait()
                    pipe.send(slot, to=(row, range(1, columns))).wait()
                else:
                    pipe.receive(slot[:received], sender=(row, 0)).wait()

    @cl.datamovement
    def write():
        for i in range(3):
            with ring.wait() as slot:
                cl.copy(slot, out.block(column, row, i)).wait()


@pytest.mark.parametrize("grid", [(1, 1), (3, 1), (1, 5), (3, 5)])
def test_pipes_multicast_on_any_grid(grid, target):
    x = np.arange(grid[0] * 11.0).reshape(-1, 11)
    out = poisoned((grid[1], *x.shape), x.dtype)
    share_rows.using(grid=grid, target=target)(x, out)
    assert (out == x).all()


def test_a_pipe_refuses_another_shape():
    with pytest.raises(cl.ProtocolError, match=r"receives float64 of shape \(2,\)"):
        share_rows.using(grid=(1, 2))(np.zeros((1, 12)), np.zeros((2, 1, 12)), 2)


def test_in_place_gives_the_same_as_out_of_place():
    a, b, c = np.random.default_rng(0).integers(-9, 9, (3, 70, 70)).astype(np.float32)
    expected = a * b + c
    multiply_add(a, b, c, a)
    np.testing.assert_array_equal(a, expected)


def test_a_block_is_read_before_its_tensor_is_overwritten(target):
    @cl.kernel(grid=(1, 1), target=target)
    def swap_halves(x, out):
        ring = cl.CircularBuffer((4,), x.dtype)

        @cl.datamovement
        def move():
            for i in range(2):
                with ring.reserve() as slot:
                    cl.copy(x.block(i), slot).wait()
            for i in range(2):
                with ring.wait() as slot:
                    cl.copy(slot, out.block(1 - i)).wait()

    x = np.arange(8)
    swap_halves(x.copy(), x.copy())  # code for separate tensors exists, and must not be used
    swap_halves(x, x)
    assert x.tolist() == [4, 5, 6, 7, 0, 1, 2, 3]


@pytest.mark.parametrize("depth", [1, 3])
def test_results_computed_in_the_tensor_land_as_copies_would(depth):
    """The writer is sometimes early and sometimes late, and blocks overhang and overwrite each other."""

    @cl.kernel(grid=(1, 1))
    def stripes(out):
        results = cl.CircularBuffer((3, 20), out.dtype, depth=depth)

        @cl.compute
        def count():
            for n in range(7):
                with results.reserve() as result:
                    result.store(cl.iota((3, 20)) + 100 * n)

        @cl.datamovement
        def write():
            for n in range(7):
                with results.wait() as result:
                    row = 2 * n - 1
                    cl.copy(result, out.at(row, n)).wait()

    outs = poisoned((2, 13, 24), np.int32)
    stripes(outs[0])
    stripes.using(target="interpreter")(outs[1])
    np.testing.assert_array_equal(outs[0], outs[1])


@cl.kernel(grid=(4, 4), check=False, threads=4)
def halve(x, out, times: cl.int32):
    @cl.compute
    def compute():
        row, column = cl.core()
        value = x[row, column]
        for _ in range(times):
            value = value * 0.5 if value > 1e-39 else value + 1e-44
        out[row, column] = value


def in_new_process(function):
    """What a function of this file prints, in a process with no other threads."""
    program = f"import sys; sys.path[:0] = {[os.path.dirname(__file__), *sys.path]}; import test_host as tests\n"
    command = [sys.executable, "-c", f"{program}tests.{function.__name__}()"]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=600).stdout


def watch_the_pool():
    def threads():
        return {task.name: (task / "stat").read_text().split()[2] for task in Path("/proc/self/task").iterdir()}

    x, out = np.ones((2, 4, 4), np.float32)
    before = threads()
    halve(x, out, 3_000_000)
    pool = threads().keys() - before.keys()
    for _ in range(20):
        halve(x, out, 30_000)
    lasted = threads().keys() - before.keys() == pool
    for _ in range(600):
        if asleep := all(threads()[name] == "S" for name in pool):
            break
        time.sleep(0.1)
    if not (child := os.fork()):
        before = threads()
        halve(x, out, 3_000_000)
        os._exit(len(threads()) - len(before))
    print(len(pool), lasted, asleep, os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    halve(x, out, 30_000)  # the process ends while they spin


@pytest.mark.slow
@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="it counts threads as Linux shows them")
def test_threads_outlive_a_launch_sleep_when_idle_and_start_again_after_a_fork():
    assert in_new_process(watch_the_pool).split() == ["3", "True", "True", "3"]


def test_the_pools_threads_flush_subnormals_as_the_caller_does():
    torch, (x, out) = pytest.importorskip("torch"), np.ones((2, 4, 4), np.float32)
    halve(x, out, 1_000_000)
    assert (out.view(np.int32) != 0).all()
    try:
        torch.set_flush_denormal(True)
        halve(x, out, 1_000_000)
    finally:
        torch.set_flush_denormal(False)
    assert (out.view(np.int32) == 0).all()


def test_many_short_launches_share_the_pool():
    def repeat(seed):
        x, out = np.full((4, 4), 2.0**seed, np.float32), poisoned((4, 4), np.float32)
        for number in range(300):
            halve(x, out, 10 if number % 7 else 3000)
            assert (out == x / 1024).all() if number % 7 else (out < 1e-38).all()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(repeat, range(3)))
