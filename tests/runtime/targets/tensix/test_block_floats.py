"""Block floats in the chip's own pages. On wolfpine the unpacker's and the packer's part in them is our amendment."""

import numpy as np
import pytest
from blockwise import blockwise, poisoned
from format_rules import awkward
from wormhole_harness import BF16, TARGET, error, large, needs_libttsim, normal

import corelane as cl
import corelane.tile
import corelane.tile.language as T
from corelane.runtime.targets.registry import TARGETS

PAGE_BYTES = {"bfloat8_b": 1088, "bfloat4_b": 576}
both = pytest.mark.parametrize("name", PAGE_BYTES)
slow = pytest.mark.slow


def packed(name, *shape, seed=0):
    return cl.Packed(awkward(np.random.default_rng([seed, *shape]), shape), name)


def by_packer(x, name):
    """Cut to bfloat16, rounded to seven bits with ties away from zero, and for four bits cut to three."""
    cut = (np.asarray(x, np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32).astype(float).reshape(-1, 16)
    step = 2.0 ** (np.floor(np.log2(np.maximum(abs(cut).max(1, keepdims=True), 1e-300))) - 6)
    steps = np.minimum(np.floor(abs(cut) / step + 0.5), 127)
    return (np.sign(cut) * (steps if name == "bfloat8_b" else steps // 16 * 16) * step).reshape(np.shape(x))


@cl.kernel(grid=(1, 1), target=TARGET, check=False)
def apply(x, y, out, function=None):
    xs, ys, results = (cl.CircularBuffer(t.shape, t.dtype, depth=1) for t in (x, y, out))

    @cl.datamovement
    def move():
        with xs.reserve() as a, ys.reserve() as b, results.reserve() as old:
            cl.copy(x, a).wait()
            cl.copy(y, b).wait()
            cl.copy(out, old).wait()
        with done.wait() as result:
            cl.copy(result, out).wait()

    done = cl.CircularBuffer(out.shape, out.dtype, depth=1)

    @cl.compute
    def work():
        with xs.wait() as a, ys.wait() as b, results.wait() as old, done.reserve() as result:
            result.store(old)
            function(a, b, result)


def notes(kernel, *arguments):
    compiled = kernel.lower(*arguments).compiled
    return compiled.planes.memories, TARGETS[TARGET].build(compiled.job(), listings=False).notes


def multiply(a, b, result):
    result.store(a @ b)


def multiply_turned(a, b, result):
    result.store(a @ b.T)


@pytest.mark.parametrize(("chip", "name"), [("wormhole", "bfloat8_b"), ("blackhole", "bfloat4_b")])
@slow
def test_weights_go_from_dram_to_the_matrix_unit_as_they_are(chip, name, monkeypatch):
    if chip != TARGET:
        monkeypatch.setenv(f"CORELANE_{chip.upper()}", "wolfpine")
    x, weights, out = normal(32, 64, dtype=BF16), cl.Packed(normal(64, 32), name), np.zeros((32, 32), np.float32)
    with cl.device_traffic() as traffic:
        apply.using(target=chip)(x, weights, out, multiply)
    assert error(out, x.astype(float) @ weights.unpack()) < 1e-3
    assert traffic.dram_read == x.nbytes + 2 * PAGE_BYTES[name] + out.nbytes


@both
def test_the_report_has_no_planes_and_no_work_for_a_processor(name):
    split, lines = notes(apply, normal(64, 64, dtype=BF16), packed(name, 64, 64), packed(name, 64, 64), multiply)
    assert not split and not [line for line in lines if "element" in line]


@pytest.mark.parametrize("function", [large(multiply), large(multiply_turned)])
@pytest.mark.parametrize(("left", "right"), [(a, b) for a in ("bfloat16", *PAGE_BYTES) for b in PAGE_BYTES])
@pytest.mark.parametrize("size", [64, 48])
def test_products_lose_nothing_by_the_phases_that_they_leave_out(left, right, function, size):
    """Integers of seven bits need all four phases as bfloat16."""
    a, b = np.random.default_rng(size).integers(-127, 128, (2, size, size)).astype(np.float32)
    x, y = (cl.Packed(a, left) if left in PAGE_BYTES else a.astype(BF16)), cl.Packed(b, right)
    plain = x.unpack().astype(BF16) if left in PAGE_BYTES else x, y.unpack().astype(BF16)
    got, want = np.zeros((2, size, size), np.float32)
    apply.using(fidelity=4)(x, y, got, function)
    apply.using(fidelity=4)(*plain, want, function)
    np.testing.assert_array_equal(got, want)
    assert error(got, plain[0].astype(float) @ (plain[1] if function is multiply else plain[1].T).astype(float)) < 1e-3


READS = {
    "transposed": lambda a: a.T * 1.0,
    "one element": lambda a: a - a[5, 17],
    "a slice across tiles": lambda a: a + a[3:40, 7:41].max(),
    "a row": lambda a: a + a[33],
    "a reduction": lambda a: a.max(axis=1),
}


@both
@pytest.mark.parametrize("read", [large(read) for read in READS])
def test_any_read_is_exact(name, read):
    x = packed(name, 48, 48)
    got, want = (blockwise(READS[read], x, dtype=np.float32, target=each) for each in (TARGET, "interpreter"))
    np.testing.assert_array_equal(got, want)


def whole(a, b, result):
    result.store(a)


def in_part(a, b, result):
    result[3:8, 16:32] = a[1:6, 5:21]


def after_a_scalar_loop(a, b, result):
    for j, i in cl.parallel(*result.shape[::-1]):
        total = 0.0
        for _ in range(b[0]):
            total += a[i, j]
        result[i, j] = total


@both
@pytest.mark.parametrize(
    ("store", "shape"),
    [
        pytest.param(whole, (32, 32), marks=slow),
        *(large(whole, shape) for shape in ((70, 80), (2048,), (3, 1040), (2, 5, 16))),
        large(in_part, (40, 48)),
        large(after_a_scalar_loop, (9, 32)),
    ],
)
def test_the_packer_rounds_as_documented(name, store, shape):
    x, out = awkward(np.random.default_rng(1), shape), packed(name, *shape)
    want = by_packer(x, name)
    if store is in_part:
        want = out.unpack()
        want[3:8, 16:32] = by_packer(x[1:6, 5:21].copy(), name)
    apply(x, np.int32([1]), out, store)
    np.testing.assert_array_equal(out.unpack(), want)


@both
@pytest.mark.parametrize(
    "corner", [pytest.param((28, 16), marks=slow), large((0, 0)), large((-3, -16)), large((35, 64))]
)
@pytest.mark.filterwarnings("ignore:.*written only in part")
def test_a_copy_moves_whole_groups_from_anywhere_bit_for_bit(name, corner):
    @cl.kernel(grid=(1, 1), check=False)
    def move(x, out, first, top, left):
        @cl.datamovement
        def copy():
            block = cl.empty((12, 48), x.dtype)
            cl.copy(x.at(top, left), block).wait()
            cl.copy(block, out.at(25, 16)).wait()
            first[0] = x[7, 21] + block[1, 3]

    results = []
    for target in (TARGET, "interpreter"):
        out, first = packed(name, 40, 64, seed=1), poisoned(1, np.float32)
        move.using(target=target)(packed(name, 40, 80), out, first, *corner)
        results.append((out.codes.tobytes(), out.scales.tobytes(), first[0]))
    assert results[0] == results[1]


@slow
def test_print(capsys):
    def talk(a):
        print(a[:2, 15:18])
        return a

    for target in (TARGET, "interpreter"):
        blockwise(talk, packed("bfloat4_b", 9, 32), dtype=np.float32, target=target)
    first, second = np.array_split(capsys.readouterr().out.splitlines(), 2)
    assert len(first) and (first == second).all()


@cl.kernel(grid=(1, 1), target=TARGET)
def fill(out):
    @cl.datamovement
    def write():
        block = cl.empty(out.shape, out.dtype)
        block.store(1.5)
        cl.copy(block, out).wait()


def test_what_a_data_mover_writes_falls_to_planes():
    assert notes(fill, packed("bfloat8_b", 2, 16))[0] == ["out", "block"]


@slow
def test_a_tensor_on_the_device_is_in_pages_and_serves_both_kinds_of_kernel():
    x = packed("bfloat8_b", 32, 32)
    with cl.device_traffic() as traffic:
        resident, out = cl.to_device(x, TARGET), np.zeros((32, 32), np.float32)
    assert traffic.to_device == 2 * 1088 and (resident.unpack() == x.unpack()).all()  # with a page of padding
    apply(resident, resident, out, whole)
    assert (out == x.unpack()).all()
    small = cl.to_device(packed("bfloat8_b", 2, 16), TARGET)
    fill(small)
    assert (small.unpack() == 1.5).all()


@needs_libttsim
@both
def test_a_tile_program_with_packed_weights_and_a_packed_result(name):
    @corelane.tile.jit(target=TARGET, mapping={"grid": (2, 2)})
    def project(x: T.Tensor((64, 96), "bfloat16"), weights: T.Tensor((96, 128), name)):
        out = T.empty((x.shape[0], weights.shape[1]), name)
        with T.Kernel(x.shape[0] // 32, weights.shape[1] // 64) as (i, j):
            a, w = T.alloc_shared((32, 32), x.dtype), T.alloc_shared((32, 64), name)
            total = T.alloc_fragment((32, 64), "float32")
            T.clear(total)
            for k in T.Pipelined(x.shape[1] // 32):
                T.copy(x[i * 32, k * 32], a)
                T.copy(weights[k * 32, j * 64], w)
                T.gemm(a, w, total)
            T.copy(total, out[i * 32, j * 64])
        return out

    rng = np.random.default_rng(0)
    x, weights = rng.integers(-4, 5, (64, 96)).astype(BF16), cl.Packed(rng.integers(-7, 8, (96, 128)), name)
    want = by_packer(x.astype(float) @ weights.unpack(), name)
    np.testing.assert_array_equal(project(x, weights).unpack(), want)
    np.testing.assert_array_equal(project(cl.to_device(x, TARGET), cl.to_device(weights, TARGET)).unpack(), want)
