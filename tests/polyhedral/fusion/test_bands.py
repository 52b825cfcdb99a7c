"""Stages on cores of their own, and the tiles that stream between them."""

import random
import runpy
from dataclasses import replace

import numpy as np
import pytest
from chain_steps import fresh, move, multiply, shift
from fused_chains import agrees, derived, layers, program, same_tiles, then_product, two_products, unrelated
from random_tile_programs import seeds
from wormhole_harness import BF16, TARGET, error, normal

import corelane as cl
import corelane.tile as T
from corelane.dataflow import ir
from corelane.dataflow.checker.proof import check
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.machine.mesh import find_mesh
from corelane.polyhedral import derive
from corelane.runtime.driver.predictions import predict
from examples.tile_streaming import recurrent_layers, reference

TALL, SPACE = (96, 32), {"grid": (2, 4), "rows": [1], "columns": [0], "fuse": "space"}


def from_below(x, w, out):
    h = fresh(x)
    shift(x, x, h, (8, 8), (0, 0))
    shift(h, x, out, (8, 8), (20, 0))


def from_the_end(x, w, out):
    h = fresh(x)
    shift(x, x, h, (8, 8), (0, 0))
    shift(h, x, out, (8, 8), (80, 0))


def other_tiles(x, w, out):
    h = fresh(x)
    shift(x, x, h, (4, 32), (0, 0))
    move(h, out, (20, 4))


slow = pytest.mark.slow


@pytest.mark.filterwarnings("error::corelane.KernelWarning")
@pytest.mark.parametrize(
    ("body", "words"),
    [
        (same_tiles, "one core of launch 1, in 6 chunks."),
        pytest.param(then_product, "all the cores of launch 1, in 6 chunks.", marks=slow),
        pytest.param(from_below, "in 6 chunks, and 2 ahead.", marks=slow),
        pytest.param(from_the_end, "one core of launch 1.", marks=slow),
        pytest.param(other_tiles, " chunks", marks=slow),
        pytest.param(two_products, "start at rows 0, 2, 4, 6", marks=slow),
    ],
)
def test_a_stage_waits_for_the_chunks_that_it_reads(body, words):
    assert words in derived(body, shape=TALL, fuse="space").account and agrees(body, TALL, mapping=SPACE)


@slow
@pytest.mark.parametrize("body", [same_tiles, then_product, from_below])
def test_no_chunk_is_awaited_too_early(body):
    def hastened(node):
        is_reader = isinstance(node, ir.SemaphoreWait) and "ready" in node.semaphore.name
        return replace(node, value=ex.sub(node.value, 1)) if is_reader else None

    kernel = derived(body, shape=TALL, fuse="space").kernel
    early = walk.with_programs(kernel, lambda _, p: walk.rewrite(p.body, hastened) if "read" in p.name else p.body)
    assert [check(each, {}).status for each in (kernel, early)] == ["proved", "faulty"]


@pytest.mark.parametrize("seed", seeds(1, 12))
def test_random_streams(seed):
    rng = random.Random(seed)
    shape, grid = (rng.randint(40, 100), rng.choice([8, 15, 24])), (rng.randint(1, 3), rng.randint(1, 3))
    tiles = [(rng.choice([2, 3, 4, 8]), rng.choice([4, 8, 24])) for _ in range(3)]
    steps = [(rng.choice([0, 0, -3, 1, 9]), rng.choice([0, 0, 2])) for _ in range(2)]
    multiplies, looks_back = rng.random() < 0.5, rng.random() < 0.5

    def body(x, w, out):
        h, g = fresh(x), fresh(x)
        shift(x, x, h, tiles[0], (0, 0))
        multiply(h, w, 0, g, tiles[1], 4) if multiplies else shift(h, x, g, tiles[1], steps[0])
        shift(g, h if looks_back else x, out, tiles[2], steps[1])

    switches = {name: rng.random() < 0.5 for name in ("share", "forward", "exchange", "split") if rng.random() < 0.3}
    mapping = {"grid": grid, "order": "rows", "blocked": False} | switches
    assert " chunks" in derived(body, shape=shape, fuse="space", **mapping).account
    assert agrees(body, shape, mapping=SPACE | mapping)


@pytest.mark.parametrize(
    ("body", "mesh", "grid", "why"),
    [(layers, "n150", (1, 4), "a loop of launches"), (same_tiles, "n150", (5, 4), "need 10 rows of cores")],
)
def test_the_account_says_why_there_are_no_bands(body, mesh, grid, why):
    account = derived(body, mesh, TALL, grid=grid, fuse="space").account
    assert why in account and "take each stage in turn" in account


@slow
def test_the_model_chooses_between_time_and_space():
    def cycles(kernel, fuse, **mapping):
        derivation = derive(kernel, find_mesh("n150"), mapping | {"fuse": fuse})
        return "in bands" in derivation.account, predict(derivation.kernel, derivation.mesh).cycles

    narrow = recurrent_layers.get_tir(layers=3, steps=32, batch=256, width=128).kernel
    (is_spatial, chosen), (_, in_turn) = cycles(narrow, None), cycles(narrow, "time")
    assert is_spatial and chosen < 0.6 * in_turn
    wide = program(then_product, (1152, 64)).kernel
    assert not cycles(wide, None)[0] and cycles(program(unrelated, TALL).kernel, "space")[0]


@slow
def test_the_derived_python_streams_too(tmp_path):
    derivation = derived(then_product, shape=TALL, fuse="space")
    (path := tmp_path / "fused.py").write_text(derivation.source)
    kernel, rng = runpy.run_path(str(path))["chain"], np.random.default_rng(0)
    tensors = [rng.integers(0, 9, [size.value for size in t.shape]).astype("f") for t in derivation.kernel.tensors]
    T.compile(program(then_product, TALL), mapping="serial")(*tensors[:2], want := np.empty_like(tensors[2]))
    kernel(*tensors)
    assert np.array_equal(tensors[2], want) and cl.check(kernel, *tensors).status == "proved"


@slow
def test_tiles_stream_on_the_chip_and_stay_out_of_its_dram():
    x, w = normal(3, 32, 32, dtype=BF16), (normal(2, 2, 32, 32) / 8).astype(BF16)
    with cl.device_traffic() as traffic:
        got = recurrent_layers.using(target=TARGET, mapping={"fuse": "space"})(x, w)
    assert error(got, reference(x, w)) < 2e-2 and traffic.dram_written == x.nbytes
