"""The operations against torch in float64. On a machine with a GPU they run there too."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import corelane as cl
from corelane import ops
from corelane.runtime.driver.session import session

TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def random(request):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, dtype=torch.float32: torch.randn(shape, generator=generator).to(request.param, dtype)


def agrees(ours, theirs, *tensors):
    got = ours(*tensors)
    want = theirs(*(x.double() if x.is_floating_point() else x for x in tensors))
    dtype = next(x.dtype for x in tensors if x.is_floating_point())
    assert got.dtype == dtype
    scale = max(1.0, want.nan_to_num().abs().max().item()) if want.numel() else 1
    torch.testing.assert_close(got.double(), want, rtol=0, atol=TOLERANCE[dtype] * scale, equal_nan=True)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((70, 33), (33, 50)),
        ((2, 1, 70, 40), (3, 40, 60)),
        ((2, 35, 33), (33, 50)),
        ((9,), (9,)),
        ((2, 3, 9), (9,)),
        ((0, 9), (9, 3)),
        ((3, 0), (0, 3)),
    ],
)
def test_matmul(left, right, random):
    agrees(ops.matmul, torch.matmul, random(*left), random(*right))


@pytest.mark.parametrize(
    ("rows", "dtype", "flipped"),
    [
        (1, torch.float32, False),
        (1, torch.float32, True),
        (3, torch.bfloat16, True),
        (130, torch.bfloat16, False),
        (130, torch.float64, True),
    ],
)
def test_linear_with_everything_fused(rows, dtype, flipped, random):
    weight = random(264, 300, dtype=dtype).T if not flipped else random(300, 264, dtype=dtype)
    tensors = random(1, rows, 264, dtype=dtype), weight, random(300, dtype=dtype), random(rows, 300, dtype=dtype)
    agrees(
        lambda x, w, b, r: ops.linear(x, w, b, activation="gelu", residual=r),
        lambda x, w, b, r: F.gelu(F.linear(x, w, b)) + r,
        *tensors,
    )


@pytest.mark.parametrize(
    ("shape", "dim"), [((3, 5, 100), -1), ((100, 7), 0), ((2, 40000), 1), ((0, 100), 1), ((4, 1), 1)]
)
def test_softmax(shape, dim, random):
    agrees(lambda x: ops.softmax(x, dim), lambda x: x.softmax(dim), random(*shape) * 20)


def test_softmax_of_nan_and_infinity(random):
    x = random(4, 100)
    x[0, 3], x[1, :50], x[2], x[3, 0] = torch.nan, -torch.inf, -torch.inf, torch.inf
    agrees(ops.softmax, lambda x: x.softmax(-1), x)


@pytest.mark.parametrize(("width", "dtype"), [(100, torch.float32), (768, torch.bfloat16), (40000, torch.float32)])
def test_norms(width, dtype, random):
    x, weight, bias = random(2, 3, width, dtype=dtype) + 5, random(width, dtype=dtype), random(width, dtype=dtype)
    agrees(ops.layer_norm, lambda x, w, b: F.layer_norm(x, (width,), w, b), x, weight, bias)
    agrees(ops.rms_norm, lambda x: F.rms_norm(x, (width,), eps=1e-6), x)


@pytest.mark.parametrize(("width", "dtype"), [(100, torch.float32), (768, torch.bfloat16), (40000, torch.float32)])
def test_layer_norm_of_a_constant_row_is_zero(width, dtype, random):
    x = random(5, width, dtype=dtype)
    x[:] = torch.tensor([[7.3], [-1000.1], [1e10], [2.0**126], [-3e38]])
    assert ops.layer_norm(x, eps=1e-12).eq(0).all()


def test_layer_norm_of_rows_with_an_offset_or_an_outlier(random):
    x = random(3, 100)
    x[0] += 1000
    x[1, 0], x[2, 1] = 1e6, -1e6
    want = F.layer_norm(x.double(), (100,))
    torch.testing.assert_close(ops.layer_norm(x)[0].double(), want[0], rtol=0, atol=4e-5)
    torch.testing.assert_close(ops.layer_norm(x)[1:].double(), want[1:], rtol=2e-6, atol=0)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu(approximate, random):
    agrees(lambda x: ops.gelu(x, approximate), lambda x: F.gelu(x, approximate=approximate), random(50, 31).T * 3)


def test_embedding(random):
    table = random(50, 24)
    indices = torch.tensor([[0, 49, 7], [7, 7, 1]], device=table.device)
    agrees(ops.embedding, F.embedding, indices, table)


def test_an_index_outside_the_table():
    with pytest.raises(cl.DeviceError, match="index 50 is outside a table of 50 rows"):
        ops.embedding(np.array([3, 50]), np.ones((50, 24), np.float32))


def reference(q, k, v, mask=None, causal=False):
    if causal:
        mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril(k.shape[2] - q.shape[2])
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


@pytest.mark.parametrize(
    ("queries", "keys", "causal", "dtype"),
    [
        (150, 150, True, torch.float32),
        (150, 200, True, torch.bfloat16),
        (150, 70, False, torch.float32),
        (150, 70, True, torch.float32),
    ],
)
def test_attention_with_grouped_heads(queries, keys, causal, dtype, random):
    q, k, v = (
        random(2, n, heads, 64, dtype=dtype).transpose(1, 2) for n, heads in ((queries, 4), (keys, 2), (keys, 2))
    )
    agrees(lambda *x: ops.attention(*x, causal=causal), lambda *x: reference(*x, causal=causal), q, k, v)


@pytest.mark.parametrize("boolean", [True, False])
def test_attention_with_a_mask(boolean, random):
    q, k, v, mask = random(2, 2, 20, 16), random(2, 2, 70, 16), random(2, 2, 70, 24), random(2, 1, 20, 70)
    mask[0, 0, 3] = -torch.inf
    agrees(lambda q, k, v, m: ops.attention(q, k, v, mask=m), reference, q, k, v, mask > 0 if boolean else mask)


@pytest.mark.parametrize("mask_shape", [None, (70,), (2, 6, 1, 70)])
def test_decoding_with_grouped_heads(mask_shape, random):
    q, k, v = random(2, 1, 7, 16)[:, :, 1:].transpose(1, 2), random(2, 2, 70, 16), random(2, 2, 70, 24)
    masks = [random(*mask_shape).expand(2, 6, 1, 70)] if mask_shape else []
    agrees(lambda q, k, v, m=None: ops.attention(q, k, v, causal=True, mask=m), reference, q, k, v, *masks)


def test_decoding_against_a_cache_compiles_once(random, monkeypatch):
    k, v = random(1, 3, 200, 32), random(1, 3, 200, 32)
    for length in (1, 2, 64, 65, 200):
        agrees(
            lambda *x: ops.attention(*x, causal=True),
            reference,
            random(1, 3, 1, 32),
            k[:, :, :length],
            v[:, :, :length],
        )
        monkeypatch.setattr("corelane.tile.functions.trace", None)  # compiling again would fail


@pytest.mark.parametrize(("shape", "dtype"), [((300, 70), torch.bfloat16), ((2, 300, 3), torch.float32)])
def test_both_operands_transposed(shape, dtype, random):
    agrees(ops.matmul, torch.matmul, random(*shape, dtype=dtype).mT, random(*shape[:-2], 260, 300, dtype=dtype).mT)


def test_numpy_in_numpy_out():
    x = np.random.default_rng(0).standard_normal((70, 33), np.float32)
    np.testing.assert_allclose(ops.matmul(x, x.T), x @ x.T, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: ops.matmul(x, x), "rows of 4 by columns of 3"),
        (lambda x: ops.matmul(x, x.T.astype(np.float64)), "they have float32, float64"),
        (lambda x: ops.linear(x, x, x[0]), "the bias must have shape"),
        (lambda x: ops.linear(x, x, activation="swish"), "the activations are"),
        (lambda x: ops.softmax(x, 2), "has no dimension 2"),
        (lambda x: ops.layer_norm(x, x[:, 0]), "`weight` must have shape"),
        (lambda x: ops.attention(x, x, x), "batch, heads, positions, features"),
        (lambda x: ops.embedding(x, x), "int32 or int64"),
        (lambda x: ops.softmax(x.tolist()), "`x` must be a NumPy array or a torch tensor, not a list"),
        (lambda x: ops.linear(x, x, residual=1.0), "`residual` must be a NumPy array"),
        (lambda x: ops.rms_norm(x, eps=None), "`eps` must be a number"),
    ],
)
def test_bad_arguments_are_blamed_on_the_caller(call, words):
    with pytest.raises(cl.ArgumentError, match=words) as caught:
        call(np.ones((3, 4), np.float32))
    assert str(caught.value).startswith(__file__)


@pytest.mark.slow
def test_a_long_sum_with_few_results_is_split_alike_for_any_number_of_cpus(monkeypatch):
    x, weight, bias = torch.randn(64, 9000), torch.randn(64, 9000), torch.randn(64)
    results, launches = [], []
    for cpus in (1, 64):
        monkeypatch.setattr("corelane.codegen.host.cpu.cpu_count", lambda cpus=cpus: cpus)
        ops.products.default_tiles.cache_clear()
        with session(observers=[launches.append]):
            results.append(ops.linear(x, weight, bias))
    ops.products.default_tiles.cache_clear()
    assert launches[0].compiled is not launches[1].compiled and all(
        each.compiled.kernel.launches[0].pipes for each in launches
    )
    assert torch.equal(*results)
    torch.testing.assert_close(results[0], F.linear(x, weight, bias), atol=1e-3, rtol=0)
