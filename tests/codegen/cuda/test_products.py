"""Matrix products by every method, and the attention that chains them."""

import ml_dtypes
import numpy as np
import pytest
from blockwise import blockwise, poisoned
from gpu import assemble, cases, on_gpu

import corelane as cl
import corelane.tile as T
from corelane.ops.products import product_kernel
from examples.matmul import matmul
from examples.tile_attention import attention, reference
from examples.tile_gemm import gemm

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def whole_numbers(shape, dtype, seed=0):
    """Their products and sums are exact in every type here, so any slip shows."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def relative_error(got, want):
    return np.linalg.norm(got.astype(np.float64) - want) / np.linalg.norm(want)


@pytest.mark.parametrize("flips", cases([""], "a", "b", "ab"))
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype", "method"),
    cases(
        [
            (64, 32, 32, BF16, "wgmma"),
            (16, 24, 16, np.float16, "mma.sync"),
            (32, 16, 32, np.int8, "mma.sync"),
            (17, 9, 5, BF16, "scalar"),
        ],
        *((m, n, k, BF16, "wgmma") for m, n, k in [(128, 256, 64), (64, 16, 16), (192, 96, 80), (64, 256, 128)]),
        *((m, n, k, np.float16, "wgmma") for m, n, k in [(256, 64, 32), (128, 48, 48), (256, 256, 32)]),
        *((m, n, k, BF16, "mma.sync") for m, n, k in [(32, 128, 64), (48, 40, 160), (16, 8, 16)]),
        *((m, n, 24, dtype, "scalar") for m, n in [(128, 128), (200, 300)] for dtype in (np.float32, np.float64)),
        (33, 40, 7, np.int32, "scalar"),
    ),
)
def test_one_product(gpu, m, n, k, dtype, method, flips):
    a, b = whole_numbers((m, k), dtype), whole_numbers((k, n), dtype, 1)
    stored = [x.T.copy() if name in flips else x for name, x in (("a", a), ("b", b))]
    got = blockwise(
        lambda p, q: (p.T if "a" in flips else p) @ (q.T if "b" in flips else q) + 1, *stored, shape=(m, n), dtype="f4"
    )
    np.testing.assert_array_equal(got, a.astype("f8") @ b.astype("f8") + 1)
    assert f"uses {method if gpu.hopper or method != 'wgmma' else 'mma.sync'}" in gpu.notes


@pytest.mark.parametrize(
    ("left", "right", "flip"), cases([(E4M3, E5M2, True)], (E4M3, E4M3, False), (E5M2, E5M2, True))
)
def test_8_bit_floats(gpu, left, right, flip):
    a, b = whole_numbers((64, 64), left), whole_numbers((64, 32), right, 1)
    got = blockwise(lambda p, q: p @ (q.T if flip else q), a, b.T.copy() if flip else b, shape=(64, 32), dtype="f4")
    np.testing.assert_array_equal(got, a.astype("f8") @ b.astype("f8"))
    assert ("uses wgmma" in gpu.notes) == (gpu.hopper and flip)


def test_float32_is_float32_unless_tf32_is_asked_for(gpu):
    a, b = np.random.default_rng(0).standard_normal((2, 32, 32), np.float32)
    want = a.astype("f8") @ b
    assert relative_error(blockwise(lambda p, q: p @ q, a, b), want) < 1e-6
    assert relative_error(blockwise(lambda p, q: cl.matmul(p, q, tf32=True), a, b), want) < 1e-3
    assert "uses mma.sync" in gpu.notes


def test_parts_of_blocks_and_a_narrow_total(gpu):
    def body(p, q, n):
        total = cl.zeros((64, 64), cl.float16)
        for step in range(n):
            cl.matmul(
                p[64:, step * 32 : step * 32 + 32], q[step * 32 : step * 32 + 32, 64:], out=total, accumulate=True
            )
        return total

    a, b = whole_numbers((128, 96), np.float16), whole_numbers((96, 128), np.float16, 1)
    np.testing.assert_array_equal(blockwise(body, a, b, shape=(64, 64), n=3), a[64:] @ b[:, 64:])


@pytest.mark.parametrize("rows", cases([64], 16, 128))
def test_a_result_feeds_both_sides_of_later_products(gpu, rows):
    def body(p, q):
        first = (p @ q).astype(cl.float16)
        second = (first @ q - first.max(axis=0, keepdims=True)).astype(cl.float16)
        return p.T @ second + second.sum(axis=0, keepdims=True)

    a, b = (whole_numbers(shape, np.float16, seed) // 2 for seed, shape in enumerate([(rows, 64), (64, 64)]))
    first = a.astype("f4") @ b
    second = (first @ b - first.max(0)).astype("f2").astype("f4")
    np.testing.assert_array_equal(blockwise(body, a, b, shape=(64, 64), dtype="f4"), a.T @ second + second.sum(0))


@pytest.mark.parametrize(
    ("m", "n", "k", "transposed"),
    cases(
        [(200, 136, 72, True)], (520, 776, 328, False), (131, 77, 45, False), (300, 258, 130, True), (1, 8, 8, False)
    ),
)
def test_explicit_matmul_on_ragged_shapes_and_odd_pitches(gpu, m, n, k, transposed):
    a, b, out = whole_numbers((m, k), BF16), whole_numbers((k, n), BF16, 1), poisoned((m, n), "f4")
    matmul(a, b.T.copy().T if transposed else b, out, 128, 64, 64)
    np.testing.assert_array_equal(out, a.astype("f8") @ b.astype("f8"))
    if gpu.hopper:
        assert ("a copy of `a` uses TMA" in gpu.notes) == (k % 8 == 0)


@pytest.mark.parametrize(
    ("causal", "length", "dim", "bm", "bn"),
    cases(
        [(True, 64, 32, 64, 32)],
        *[
            (False, 1000, 128, 128, 128),
            (True, 1000, 128, 128, 128),
            (True, 200, 64, 128, 64),
            (False, 400, 64, 192, 96),
        ],
    ),
)
def test_attention_stays_in_registers(gpu, causal, length, dim, bm, bn):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((3, heads, length, dim)).astype(BF16) for heads in (8, 2, 2))
    got = T.jit(attention.func)(q, k, v, causal, bm, bn, dtype=T.bfloat16)
    assert relative_error(got, reference(*(x.astype("f4") for x in (q, k, v)), causal)) < 5e-3
    assert "not in registers" not in gpu.notes or not gpu.hopper


@pytest.mark.parametrize("name", ["gemm", "attention"])
def test_the_fast_kernels_neither_spill_nor_stall_their_tensor_cores(name):
    x = whole_numbers((1, 1, 640, 128), BF16)
    with on_gpu() as gpu:
        if name == "gemm":
            T.jit(gemm.func)(x[0, 0], x[0, 0].T.copy(), 128, 256, 64, dtype=T.bfloat16)
        else:
            T.jit(attention.func)(x, x.copy(), x.copy(), True, dtype=T.bfloat16)
    if not gpu.hopper or (said := assemble(gpu.last.files["ptx"], optimise=True)) is None:
        pytest.skip("it takes ptxas, and no GPU other than a Hopper")
    assert "uses wgmma" in gpu.notes and "cannot" not in gpu.notes and "not in registers" not in gpu.notes
    assert " 0 bytes spill stores" in said and "C75" not in said, said


@pytest.mark.parametrize(("n", "bm", "bn"), cases([(72, 128, 128)], (300, 128, 128), (520, 64, 256), (200, 128, 80)))
def test_a_residual_too_large_to_stage_is_prefetched_during_its_product(gpu, n, bm, bn):
    x, weight, residual = (
        whole_numbers(size, "f2", seed) for seed, size in enumerate([(150, 640), (n, 640), (150, n)])
    )
    got = product_kernel.using()(x, weight, None, residual, "", "float16", True, True, (bm, bn, 64, 2))
    np.testing.assert_array_equal(got, x.astype("f4") @ weight.astype("f4").T + residual)
    assert b"prefetch.global.L2" in gpu.last.files["ptx"]


MASKS = {
    "causal": lambda i, j, n: j + 64 * n <= i + 70,
    "window": lambda i, j, n: (2 * j - i < 130 - 30 * n) & (j + n >= 2),
    "outside": lambda i, j, n: (j + 20 * n >= 100) | (i < n - 2),
    "short circuits": lambda i, j, n: (j + 20 * n >= 100 or i < n - 2) and n < 5,
}


@pytest.mark.parametrize("sides", cases([(0.0, -np.inf), (-1e4, 0.0)], (-np.inf, 0.0)))
@pytest.mark.parametrize("name", cases(["window", "short circuits"], "causal", "outside"))
def test_a_mask_under_a_product_is_skipped_only_where_it_hides_nothing(gpu, name, sides):
    mask = MASKS[name]

    def body(p, q, count):
        result, scores = cl.empty((6, 64, 64)), cl.empty((64, 64))
        for n in range(count):
            for i, j in cl.parallel(64, 64):
                scores[i, j] = cl.where(mask(i, j, n), *sides)
            cl.matmul(p, q, out=scores, accumulate=True)
            result[n] = scores
        return result

    a, b = whole_numbers((64, 32), BF16), whole_numbers((32, 64), BF16, 1)
    n, i, j = np.indices((6, 64, 64))
    want = np.where(np.vectorize(mask)(i, j, n), *sides) + a.astype("f4") @ b.astype("f4")
    np.testing.assert_array_equal(blockwise(body, a, b, shape=want.shape, dtype="f4", n=6), want)


def test_long_sums_of_8_bit_floats_are_made_in_float32(gpu):
    a, b = np.random.default_rng(0).uniform(0, 1, (2, 128, 8192)).astype(E4M3)
    out = poisoned((128, 128), "f4")
    matmul.using(grid=(1, 1))(a, b.T, out, 128, 128, 128)
    assert relative_error(out, a.astype("f8") @ b.astype("f8").T) < 1e-3


def small(block):
    """Whole numbers from -1 to 2, so that a chain of products stays exact."""
    return ((block.astype("int32") & 3) - 1).astype("float16")


def centred(scores, n):
    return small(scores - scores.max(axis=1, keepdims=True) + n)


@pytest.mark.parametrize("chained", cases([""], "in registers", "through memory"))
@pytest.mark.parametrize("rows", cases([128], 64, 192))
def test_a_pipelined_loop_of_any_length(gpu, rows, chained):
    @cl.kernel(grid=(1, 1))
    def stream(q, k, v, out, iterations: cl.int64):
        queries = cl.CircularBuffer((rows, 64), q.dtype, depth=1)
        keys, values = cl.CircularBuffer((64, 64), q.dtype, depth=1), cl.CircularBuffer((64, 64), q.dtype)

        @cl.datamovement
        def read():
            for repeat in range(2):
                with queries.reserve() as slot:
                    cl.copy(q, slot).wait()
                for n in range(repeat, iterations):
                    with values.reserve() as second, keys.reserve() as first:
                        cl.copy(v.block(n, 0), second).wait()
                        cl.copy(k.block(n, 0), first).wait()

        @cl.compute
        def compute():
            total, wider = cl.zeros((rows, 64)), cl.empty((rows, 128), q.dtype)
            for repeat in range(2):
                with queries.wait() as left:
                    for n in range(repeat, iterations):
                        with keys.wait() as first, values.wait() as second:
                            if chained == "through memory":
                                wider[:, 64:] = centred(left @ first, n)
                                total += wider[:, 64:] @ second
                            else:
                                total += (centred(left @ first, n) if chained else left) @ second
            for i, j in cl.parallel(rows, 64):
                out[i, j] = total[i, j]

    q, k, v = (whole_numbers((n, 64), np.float16, seed) for seed, n in enumerate((rows, 64 * 20, 64 * 20)))
    first, second = k.astype("f4").reshape(20, 64, 64), v.astype("f4").reshape(20, 64, 64)
    for iterations in (0, 1, 2, 3, 20):
        out, steps = poisoned((rows, 64), "f4"), [*range(iterations), *range(1, iterations)]
        stream(q, k, v, out, iterations)
        want = sum(((centred(q @ first[n], n) if chained else q) @ second[n] for n in steps), np.zeros_like(out))
        np.testing.assert_array_equal(out, want)
    overlaps = b"wgmma.wait_group.sync.aligned 1" in gpu.last.files["ptx"]
    assert overlaps == gpu.hopper or chained == "through memory"


STEPS = (
    lambda x, y, z: small(x @ z),
    lambda x, y, z: small(small(x @ y.T) @ y),
    lambda x, y, z: small(y @ small(x.T @ y)),
    lambda x, y, z: small(x @ z + y.astype("float32").sum(axis=1, keepdims=True)),
    lambda x, y, z: small(x @ z.T - x.max(axis=0, keepdims=True)),
    lambda x, y, z: small(x.astype("float32").cumsum(axis=1) + y @ z),
    lambda x, y, z: small(x * z[3] + y[:, 5:6] + x.min()),
    lambda x, y, z: small(small(z @ x.T).T @ z),
    lambda x, y, z: small(x[:, :16] @ z[:16] + y[:, -16:] @ z[-16:]),
)


@pytest.mark.parametrize("seed", cases([1], 0, *range(2, 60)))
def test_random_chains_whose_layouts_disagree(gpu, seed):
    rng = np.random.default_rng(seed)
    rows, columns = (int(rng.choice([16, 32, 48, 64, 64, 96, 128, 128, 192])) for _ in range(2))
    steps = tuple(STEPS[n] for n in rng.integers(len(STEPS), size=3))

    def body(x, y, z):
        return steps[2](steps[1](steps[0](x, y, z), y, z), x, z)

    inputs = [
        whole_numbers(shape, "f2", n) // 2 for n, shape in enumerate([(rows, columns)] * 2 + [(columns, columns)])
    ]
    np.testing.assert_array_equal(blockwise(body, *inputs), body(*inputs))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_start_that_is_divided_keeps_tma(dynamic):
    """Two 4-bit weights lie in each byte."""
    k, bk = T.dynamic("k") if dynamic else 512, 64

    @T.prim_func
    def unpack(b: T.Tensor((64, 256), "uint8"), out: T.Tensor((64, k), "float16")):
        with T.Kernel(1):
            packed, plain = T.alloc_shared((64, bk // 2), "uint8"), T.alloc_fragment((64, bk), "float16")
            for s in T.Pipelined(k // bk, num_stages=2):
                T.copy(b[0, s * bk // 2], packed)
                for i, j in T.Parallel(64, bk):
                    plain[i, j] = (packed[i, j // 2] >> 4 * (j % 2)) & 15
                T.copy(plain, out[0, s * bk])

    b, out = np.random.default_rng(0).integers(0, 256, (64, 256), np.uint8), poisoned((64, 512), np.float16)
    with on_gpu() as builds:
        T.compile(unpack)(b, out)
    assert (out == np.stack([b & 15, b >> 4], axis=-1).reshape(64, 512)).all()
    assert ("a copy of `b` uses TMA" in builds.notes) == builds.hopper


@pytest.mark.parametrize(
    ("accumulators", "k", "said"),
    [(1, 1024, "is pipelined"), (1, 128, "fewer than 4 iterations"), (2, 1024, "is pipelined")],
)
def test_the_report_says_why_a_loop_is_not_pipelined(accumulators, k, said):
    @T.prim_func
    def gated(a: T.Tensor((128, k), "bfloat16"), b: T.Tensor((k, 64), "bfloat16"), out: T.Tensor((128, 64), "float32")):
        with T.Kernel(1):
            left, right = T.alloc_shared((128, 64), "bfloat16"), T.alloc_shared((64, 64), "bfloat16")
            totals = [T.alloc_fragment((128, 64), "float32") for _ in range(accumulators)]
            for total in totals:
                T.clear(total)
            for s in T.Pipelined(k // 64, num_stages=2):
                T.copy(a[0, s * 64], left)
                T.copy(b[s * 64, 0], right)
                for total in totals:
                    T.gemm(left, right, total)
            for i, j in T.Parallel(128, 64):
                out[i, j] = sum(total[i, j] for total in totals)

    a, b, out = whole_numbers((128, k), BF16), whole_numbers((k, 64), BF16), poisoned((128, 64), np.float32)
    with on_gpu() as builds:
        T.compile(gated)(a, b, out)
    assert (out == accumulators * (a.astype(np.float32) @ b.astype(np.float32))).all()
    assert said in builds.notes or not builds.hopper


@pytest.mark.slow
@pytest.mark.parametrize("style", ["gated", "summed", "trailing"])
def test_loops_are_pipelined_by_their_dependences(gpu, style):
    @cl.kernel(grid=(1, 1))
    def stream(a, b, out, steps: cl.int64):
        left, first, second = (cl.CircularBuffer((64, 64), a.dtype) for _ in range(3))

        def fill(ring, source, shift):
            for n in range(steps):
                with ring.reserve() as slot:
                    cl.copy(source.block(n + shift, 0), slot).wait()

        cl.datamovement(lambda: fill(left, a, 0))
        cl.datamovement(lambda: fill(first, b, 0))
        cl.datamovement(lambda: fill(second, b, 1))

        @cl.compute
        def compute():
            one, other, count = cl.zeros((64, 64)), cl.zeros((64, 64)), cl.zeros((64, 1))
            for _ in range(steps):
                with left.wait() as x, first.wait() as y, second.wait() as z:
                    if style == "trailing":
                        scores = x @ y
                        other += small(scores) @ z
                        count += scores.sum(1, keepdims=True)
                    else:
                        one += x @ y
                        cl.matmul(x, z, out=one if style == "summed" else other, accumulate=True)
            for i, j in cl.parallel(64, 64):
                out[i, j] = one[i, j] + 2 * other[i, j] + count[i, 0]

    a, b = whole_numbers((64 * 9, 64), np.float16), whole_numbers((64 * 10, 64), np.float16, 1)
    x, y = a.astype("f4").reshape(9, 64, 64), b.astype("f4").reshape(10, 64, 64)
    scores, more = x @ y[:9], x @ y[1:]
    terms = {"gated": scores + 2 * more, "summed": scores + more}
    terms["trailing"] = 2 * ((scores.astype("i4") & 3) - 1) @ y[1:] + scores.sum(2, keepdims=True)
    for steps in (0, 1, 2, 9):
        stream(a, b, out := poisoned((64, 64), "f4"), steps)
        np.testing.assert_array_equal(out, terms[style][:steps].sum(0))
    assert ("is pipelined" in gpu.notes) == gpu.hopper


def test_an_accumulator_stays_in_registers_when_it_is_read_in_another_order(gpu):
    @T.prim_func
    def swapped(
        a: T.Tensor((64, 256), "float16"), b: T.Tensor((256, 64), "float16"), out: T.Tensor((64, 64), "float32")
    ):
        with T.Kernel(1):
            left, right = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            total = T.alloc_fragment((64, 64), "float32")
            T.clear(total)
            for s in T.Pipelined(4, num_stages=2):
                T.copy(a[0, s * 64], left)
                T.copy(b[s * 64, 0], right)
                T.gemm(left, right, total)
            for i, j in T.Parallel(64, 64):
                out[i, j] = total[i, j] - 2 * total[63 - i, j ^ 1]

    a, b, out = whole_numbers((64, 256), np.float16), whole_numbers((256, 64), np.float16, 1), poisoned((64, 64), "f4")
    T.compile(swapped)(a, b, out)
    product = a.astype("f4") @ b.astype("f4")
    np.testing.assert_array_equal(out, product - 2 * product[::-1, np.arange(64) ^ 1])
    assert "in another layout, from a copy" in gpu.notes and "\nin registers: `" in gpu.notes


@pytest.mark.parametrize("is_free", [True, False])
def test_a_product_starts_before_work_that_it_does_not_need(gpu, is_free):
    @T.jit
    def two(a, b, c, out):
        a: T.Tensor((64, 64), "float16")
        b: T.Tensor((320, 64), "float16")
        c: T.Tensor((320, 64), "float16")
        out: T.Tensor((64, 64), "float32")
        with T.Kernel(1):
            p, q, r = (T.alloc_shared((64, 64), "float16") for _ in range(3))
            first, second, total = (T.alloc_fragment((64, 64), "float32") for _ in range(3))
            T.copy(a, p)
            T.clear(total)
            for k in T.Pipelined(5, num_stages=2):
                T.copy(b[64 * k, 0], q)
                T.gemm(p, q, first, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    first[i, j] = T.max(first[i, j], 0)
                if not is_free:
                    T.copy(first, second)
                T.copy(c[64 * k, 0], r)
                T.gemm(p, r, second, clear_accum=is_free)
                for i, j in T.Parallel(64, 64):
                    total[i, j] += first[i, j] * second[i, j]
            T.copy(total, out)

    a, b, c = whole_numbers((64, 64), "f2"), whole_numbers((320, 64), "f2", 1), whole_numbers((320, 64), "f2", 2)
    two(a, b, c, out := poisoned((64, 64), "f4"))
    first, second = (a.astype("f8") @ x.reshape(5, 64, 64) for x in (b, c))
    np.testing.assert_array_equal(out, (first.clip(0) * (second + first.clip(0) * (not is_free))).sum(0))
    assert (b"wgmma.wait_group.sync.aligned 1" in gpu.last.files["ptx"]) == (is_free and gpu.hopper)
