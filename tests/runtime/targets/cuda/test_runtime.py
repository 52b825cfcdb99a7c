"""Launching: streams, graphs, foreign tensors and failures."""

import inspect
import threading

import numpy as np
import pytest
from gpu import PRESENT, needs_gpu

import corelane as cl
from corelane import ops
from examples.elementwise import multiply_add
from examples.matmul_semaphores import matmul
from examples.tile_gemm import gemm


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("torch has no GPU")
    return torch


def line_of(kernel, text):
    lines, first = inspect.getsourcelines(kernel.__wrapped__)
    return first + next(n for n, line in enumerate(lines) if text in line)


@pytest.mark.skipif(PRESENT, reason="there is a GPU")
def test_a_missing_gpu_is_said():
    x = np.ones((32, 32), np.float32)
    with pytest.raises(cl.DeviceError, match="NVIDIA driver"):
        multiply_add.using(target="cuda")(x, x, x, x.copy())


@pytest.mark.parametrize(("option", "value"), [("gpu", "sm_75"), ("timeout", 0), ("timeout", "long")])
def test_bad_options(option, value):
    x = np.ones((32, 32), np.float32)
    with pytest.raises(cl.ArgumentError, match=option):
        multiply_add.using(target="cuda", **{option: value})(x, x, x, x.copy())


@needs_gpu
def test_torch_tensors_on_a_stream_and_off_their_alignment(torch):
    stream = torch.cuda.Stream()
    for skew in (0, 1, 4):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # a launch on any other stream would run before its inputs exist
            a, b, c, out = (
                torch.randint(9, (64 * 96 + skew,), device="cuda").float()[skew:].view(64, 96) for _ in "abcd"
            )
            multiply_add(a, b, c, out)
            assert torch.equal(out, a * b + c)


@needs_gpu
def test_a_graph_replays_plain_and_communicating_kernels(torch):
    a, b, c, out, product = torch.zeros(5, 96, 96, device="cuda")

    def step():
        multiply_add(a, b, c, out)
        matmul(out, b, product)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    for _ in range(3):
        for x in (a, b, c):
            x.copy_(torch.randint(5, (96, 96)))
        graph.replay()
        assert torch.equal(product, (a * b + c) @ b)


@needs_gpu
def test_a_graph_replays_a_launch_that_starts_before_the_last_one_ends(torch):
    q, (k, v) = torch.zeros(2, 4, 1, 64, device="cuda").half(), torch.zeros(2, 2, 4, 4000, 64, device="cuda").half()
    ops.attention(q, k, v)  # it splits the keys, and a second launch joins the parts
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ops.attention(q, k, v)
    for _ in range(3):
        for x in (q, k, v):
            x.normal_()
        graph.replay()
        want = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float())
        torch.testing.assert_close(out.float(), want, atol=1e-3, rtol=1e-2)


@needs_gpu
def test_dlpack_tensors_from_another_thread(torch):
    class Foreign:
        def __init__(self, tensor):
            self.__dlpack__ = tensor.__dlpack__

    a, out = torch.randint(9, (64, 64), device="cuda").float(), torch.zeros(64, 64, device="cuda")
    thread = threading.Thread(target=multiply_add, args=(a, a, a, out))
    thread.start()
    thread.join()
    assert torch.equal(out, a * a + a)
    multiply_add(Foreign(out), Foreign(a), Foreign(a), Foreign(out))
    assert torch.equal(out, (a * a + a) * a + a)


@needs_gpu
def test_cupy_arrays_on_their_own_stream_and_beside_torchs(torch):
    cupy, stream = pytest.importorskip("cupy"), torch.cuda.Stream()  # it does not wait for the default stream
    for beside_torch in (False, True):
        with cupy.cuda.Stream.from_external(stream):
            a, out = cupy.zeros((2, 64, 64), "float32")
            with torch.cuda.stream(stream):
                torch.cuda._sleep(200_000_000)
            a += 3
            with torch.cuda.stream(torch.cuda.Stream()):
                result = torch.zeros(64, 64, device="cuda") if beside_torch else out
                multiply_add(a, a, a, result)
                assert (result == 12).all()


@needs_gpu
def test_a_repeated_call_follows_the_stream_and_the_addresses(torch):
    for iteration, stream in enumerate([torch.cuda.current_stream(), torch.cuda.Stream()] * 3):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)
            a, b = torch.randint(5, (2, 128, 128), device="cuda").half() + iteration
            assert torch.equal(gemm(a, b, 64, 64, 32, "float16"), (a.float() @ b.float()).half())


@cl.kernel(grid=(2, 2), check=False, timeout=0.2)
def starved(x, out, blocks: cl.int64):
    ring, (row, column) = cl.CircularBuffer((64, 64), x.dtype), cl.core()

    @cl.datamovement
    def read():
        for _ in range(blocks if (row, column) == (1, 0) else 500):
            with ring.reserve() as slot:
                cl.copy(x, slot).wait()

    @cl.compute
    def consume():
        total = cl.zeros((64, 64))
        for _ in range(500):
            with ring.wait() as block:
                total += block @ block
        for i, j in cl.parallel(64, 64):
            out[row, column, i, j] = total[i, j]


@needs_gpu
@pytest.mark.parametrize("path", ["native", "sm_80"])
@pytest.mark.parametrize(("blocks", "stuck"), [(3, "ring.wait()"), (600, "ring.reserve()")])
def test_a_deadlock_is_reported_and_torch_survives(torch, path, blocks, stuck):
    kernel = starved.using(gpu=path)
    x, out = torch.ones(64, 64, device="cuda").half(), torch.zeros(2, 2, 64, 64, device="cuda")
    for notice in (cl.synchronize, lambda: (torch.cuda.synchronize(), kernel(x, out, 500))):
        kernel(x, out, blocks)
        with pytest.raises(cl.DeadlockError, match=r"on core \(1, 0\) gave up") as caught:
            notice()
        assert caught.value.span.line == line_of(starved, stuck)
    kernel(x, out, 500)
    cl.synchronize()
    assert (out == 64 * 500).all()


@needs_gpu
def test_a_semaphore_that_nobody_signals():
    @cl.kernel(grid=(1, 2), target="cuda", check=False, timeout=0.2)
    def lonely(x):
        flag = cl.Semaphore(name="flag")

        @cl.datamovement
        def wait():
            flag.increment(to=(0, 0))
            flag.wait(2)

    with pytest.raises(cl.DeadlockError, match=r"core \(0, 1\).*`flag`"):
        lonely(np.zeros(1))


@needs_gpu
def test_a_bad_index_is_reported_with_its_value():
    @cl.kernel(grid=(1, 1), target="cuda", check=False)
    def pick(rows, out):
        @cl.compute
        def compute():
            table = cl.iota((8,)) * 2
            for i in cl.parallel(4):
                out[i] = table[rows[i]]

    out = np.zeros(4, np.int32)
    with pytest.raises(cl.BoundsError, match=r"index \[9\]"):
        pick(np.array([1, 9, 2, 3]), out)
    pick(np.array([1, 7, 2, 3]), out)
    assert list(out) == [2, 14, 4, 6]


@needs_gpu
def test_a_communicating_grid_that_cannot_run_at_once_is_refused():
    a = np.ones((64, 64), np.float32)
    with pytest.raises(cl.CapacityError, match=r"can run only \d+ of them at once"):
        matmul.using(grid=(64, 64), target="cuda", check=False)(a, a, a)  # in place, so its cores must talk


@needs_gpu
@pytest.mark.parametrize("path", ["native", "sm_80"])
def test_a_tensor_of_more_than_two_to_the_31_elements(torch, path):
    x = torch.randint(-5, 6, (33000, 66000), device="cuda", dtype=torch.int8)
    out = torch.full_like(x, 99)
    multiply_add.using(grid=(12, 11), gpu=path, check=False)(x, x, x, out, (64, 256))
    assert torch.equal(out, x * x + x)


@needs_gpu
def test_the_autotuner_times_the_gpu_and_not_the_launch(torch):
    a, b = torch.randint(-2, 3, (2, 4096, 4096), device="cuda").half()
    configs = [{"bm": 64, "bn": 16}, {"bm": 128, "bn": 256}, {"bm": 64, "bn": 32}]
    tuned = cl.autotune(configs=configs, warmup=1, rep=5, cache=False)(gemm)
    assert torch.equal(tuned(a, b, dtype="float16"), (a.double() @ b.double()).half())
    assert tuned.tune(a, b, dtype="float16").config == configs[1]


def test_each_launch_has_its_own_scalars(torch):
    @cl.kernel(grid=(1, 1), target="cuda")
    def record(out, at: cl.int32, value: cl.float32):
        @cl.compute
        def write():
            out[at] = value

    out = torch.zeros(50, device="cuda")
    for at in range(50):
        record(out, at, at + 0.5)
    assert out.tolist() == [at + 0.5 for at in range(50)]
