"""Split reductions: which loops may be split, and that the parts together give the serial result."""

import random

import numpy as np
import pytest
import tile_kernels as tk
from random_tile_programs import random_mapping, random_mesh
from tile_kernels import at, buffer, bx, fill, load, loop, plus, store, tensor, verified

import corelane as cl
import corelane.tile as T
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import bfloat16, float32
from corelane.dataflow.machine.mesh import find_mesh, generic_mesh
from corelane.dataflow.timing import predict
from corelane.polyhedral import derive
from examples.tile_attention import attention, reference
from examples.tile_gemm import gemm


def parts(derivation):
    return derivation.plans[0].space.parts


def folding(update, blocks=2, steps=7, dtype=float32, start=None, extra=lambda acc, tile, out: []):
    """Each block starts from its old result, and folds tiles into it."""
    x, out = tensor("x", blocks, steps, 4), tensor("out", blocks, 4, dtype=dtype)
    tile, acc = buffer("tile", 4), buffer("acc", 4, dtype=dtype)

    def step(k):
        folded = fill(acc, lambda i: update(at(acc, i), ex.cast(at(tile, i), dtype)))
        return [load(x, (bx, k, 0), tile), folded, *extra(acc, tile, out)]

    body = [load(out, (bx, 0), acc), loop(0, start or steps, step), store(acc, out, (bx, 0))]
    return tk.kernel((x, out), [blocks], body)


UPDATES = {
    "sum": plus,
    "difference": lambda acc, x: ex.op("sub", plus(x, acc), ex.op("mul", x, x)),
    "product": lambda acc, x: ex.op("mul", acc, x),
    "maximum": lambda acc, x: ex.op("fmax", x, acc),
    "masked": lambda acc, x: ex.where(ex.op("lt", x, ex.const(1, float32)), ex.op("min", acc, x), acc),
}


@pytest.mark.parametrize("name", UPDATES)
def test_the_old_value_takes_part_once(name):
    derivation = verified(folding(UPDATES[name]), mapping={"split": 3}, reprint=name == "sum")
    assert parts(derivation) == 3 and not derivation.warnings


def test_a_loop_whose_length_differs_between_blocks():
    assert parts(verified(folding(plus, 6, 6, start=ex.add(bx, 1)), mapping={"split": 4}, reprint=False)) == 4


@pytest.mark.parametrize(
    ("tiled", "why"),
    [
        (folding(plus, dtype=bfloat16), "narrower than float32"),
        (folding(lambda acc, x: plus(ex.op("mul", acc, x), x)), "does more with `acc`"),
        (folding(lambda acc, x: plus(acc, acc)), "does more with `acc`"),
        (folding(lambda acc, x: ex.op("sub", x, acc)), "does more with `acc`"),
        (folding(lambda acc, x: x), "does more with `acc`"),
        (
            folding(plus, extra=lambda acc, tile, out: [fill(acc, lambda i: ex.op("max", at(acc, i), at(tile, i)))]),
            "does more",
        ),
        (folding(plus, extra=lambda acc, tile, out: [store(tile, out, (bx, 0))]), "writes a tensor"),
        (folding(plus, extra=lambda *_: [ir.Assign(ir.Var("n"), ex.add(ir.Var("n"), 1))]), "the variable `n`"),
        (folding(plus, extra=lambda *_: [ir.If(ex.eq(bx, 1), (ir.Break(),))]), "does not count up"),
    ],
)
def test_what_is_no_reduction_stays_whole(tiled, why):
    derivation = derive(tiled, generic_mesh(), {"split": 2})
    assert parts(derivation) == 1 and why in derivation.account


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 40))])
def test_random_shapes_meshes_and_mappings(seed):
    rng = random.Random(seed)
    sizes = {"m": rng.randint(0, 14), "k": rng.randint(0, 40)}
    scalars = {name: size for name, size in sizes.items() if rng.random() < 0.3}
    m, k = (ir.Var(name) if name in scalars else size for name, size in sizes.items())
    tiled = tk.gemm(m, rng.randint(1, 14), k, stages=rng.randint(0, 3), flat=rng.random() < 0.2)
    if rng.random() < 0.3:
        tiled, scalars = tk.attention(1, 2, rng.randint(1, 20), group=2, causal=True), {}
    mesh = random_mesh(rng)
    mapping = random_mapping(rng, mesh, len(tiled.launches[0].blocks))
    wanted = rng.randint(1, mapping.get("grid", mesh.grid)[1])
    try:
        derivation = verified(tiled, mesh, mapping | {"split": wanted}, scalars, reprint=seed % 3 == 0)
    except cl.CapacityError:
        assert "rows" in mapping or "columns" in mapping
    else:
        assert parts(derivation) == wanted


def test_too_many_parts_are_refused():
    with pytest.raises(cl.CapacityError, match="17 parts must run at the same time"):
        derive(tk.gemm(4, 4, 400), generic_mesh((4, 4)), {"split": 17})


def test_a_skinny_product_is_split_on_every_kind_of_machine_and_a_square_one_on_none():
    skinny, square = tk.gemm(64, 64, 65536, 64, 64, 64), tk.gemm(2048, 2048, 2048, 128, 128, 64)
    for mesh in (generic_mesh(), find_mesh("h100"), find_mesh("n150")):
        assert parts(derive(skinny, mesh)) >= 8
        assert parts(derive(skinny, mesh, {"split": False})) == parts(derive(square, mesh)) == 1


@pytest.mark.slow
def test_a_skinny_product_takes_little_more_than_reading_its_inputs():
    mesh = find_mesh("n150")
    derivation = derive(tk.gemm(64, 64, 65536, 64, 64, 128), mesh)
    assert predict(derivation.kernel, mesh).cycles < 2 * (2 * 64 * 65536 * 4) / mesh.hardware.dram_rate


@pytest.mark.slow
def test_the_bits_do_not_depend_on_the_threads(target):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((20, 900), np.float32), rng.standard_normal((900, 40), np.float32)
    counts = [{"threads": n} for n in (1, 3)] if target == "host" else [{}]
    results = [gemm.using(target=target, mapping={"split": 5}, **each)(a, b, 32, 32, 32) for each in counts]
    np.testing.assert_allclose(results[0], a @ b, atol=2e-4)
    np.testing.assert_array_equal(results[0], results[-1])


@pytest.mark.parametrize(
    ("causal", "where"), [(True, "interpreter"), pytest.param(False, "host", marks=pytest.mark.slow)]
)
def test_a_running_softmax_is_split(causal, where):
    """With a causal mask, some parts have no iteration, and some rows see only masked scores in a part."""
    rng = np.random.default_rng(0)
    q, k, v = rng.standard_normal((3, 1, 1, 70, 16), np.float32) * 3
    kernel = attention.using(target=where, mapping={"split": 3})
    np.testing.assert_allclose(kernel(q, k, v, causal, 32, 16), reference(q, k, v, causal), atol=1e-4)
    assert (
        "acc (rescaled add)"
        in derive(attention.get_tir(q, k, v, causal, 32, 16).kernel, generic_mesh(), {"split": 3}).account
    )


def log_sum_exp(form):
    @T.prim_func
    def kernel(x: T.Tensor((4, 96), "float32"), out: T.Tensor((4,), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((4, 4), "float32")
            peak, old, total, part = (T.alloc_fragment(4, "float32") for _ in range(4))
            T.fill(peak, -T.infinity("float32"))
            T.fill(total, 0)
            for k in T.Pipelined(24):
                T.copy(x[0, k * 4], tile)
                T.copy(peak, old)
                T.fill(peak, -T.infinity("float32"))
                T.reduce_max(tile, peak, clear=False)
                for i in T.Parallel(4):
                    peak[i] = T.max(peak[i], old[i])
                for i, j in T.Parallel(4, 4):
                    shift = old[i] if form == "stale" else peak[j] if form == "crossed" else peak[i]
                    tile[i, j] = T.exp(tile[i, j] * 0.5 - shift * (0.25 if form == "unequal" else 0.5))
                T.reduce_sum(tile, part)
                for i in T.Parallel(4):
                    fade = 1.0 if form == "unfaded" else T.exp(old[i] * 0.5 - peak[i] * 0.5)
                    total[i] = total[i] * fade + part[i] + (1.0 if form == "offset" else 0.0 * part[i])
            for i in T.Parallel(4):
                out[i] = T.log(total[i]) + peak[i] * 0.5

    return kernel


def test_a_running_maximum_in_another_style():
    x = np.random.default_rng(0).standard_normal((4, 96), np.float32) * 50
    x[1, 4:] = -np.inf
    assert parts(derive(log_sum_exp("").kernel, generic_mesh(), {"split": 5})) == 5
    found = T.compile(log_sum_exp(""), out_idx=1, target="interpreter", mapping={"split": 5})(x)
    np.testing.assert_allclose(found, np.logaddexp.reduce(x.astype(float) / 2, axis=1), rtol=1e-5)


@pytest.mark.parametrize("form", ["stale", "crossed", "unequal", "unfaded", "offset"])
def test_what_only_looks_like_a_running_softmax_stays_whole(form):
    assert parts(derive(log_sum_exp(form).kernel, generic_mesh(), {"split": 5})) == 1
