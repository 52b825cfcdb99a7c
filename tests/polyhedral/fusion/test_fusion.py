"""Launches as the stages of one: what is fused, who waits for whom, and where intermediates lie."""

import runpy
from dataclasses import replace

import numpy as np
import pytest
from chain_steps import move
from fused_chains import (
    GRID,
    agrees,
    by_element,
    derived,
    layers,
    program,
    same_tiles,
    then_product,
    two_products,
    unrelated,
    with_halo,
)
from fuzz import campaign
from fuzz.worker import attempt
from wormhole_harness import BF16, TARGET, error, large, normal

import corelane as cl
import corelane.tile as T
from corelane import ops
from corelane.dataflow import ir
from corelane.dataflow.checker.proof import check
from corelane.dataflow.ir import walk
from corelane.dataflow.machine.mesh import find_mesh
from corelane.dataflow.passes.capacity import fullest_memory
from corelane.polyhedral import derive
from corelane.runtime.driver.pipeline import Compiled
from corelane.runtime.driver.predictions import predict


@pytest.mark.parametrize(
    ("body", "waits", "home"),
    [
        (same_tiles, "its own core of launch 1", "stays in local memory, on the core that wrote each tile"),
        (then_product, "cores in its row of launch 1", "stays in local memory"),
        (with_halo, "cores in its row of launch 1", "stays in local memory"),
        (by_element, "of launch 2", "goes through main memory: line"),
    ],
)
def test_a_core_waits_for_those_that_it_depends_on(body, waits, home):
    derivation = derived(body)
    assert len(derivation.kernel.launches) == 1 and waits in derivation.account and agrees(body)
    assert home in derivation.account


def test_stages_that_share_nothing_do_not_wait():
    (launch,) = derived(unrelated).kernel.launches
    assert not launch.semaphores and agrees(unrelated)


@pytest.mark.parametrize("body", [then_product, layers])
def test_every_handshake_is_needed(body):
    kernel = derived(body).kernel

    def without(semaphore):
        def kept(body):
            others = (s for s in body if not (isinstance(s, ir.SemaphoreWait) and s.semaphore is semaphore))
            return tuple(walk.with_bodies(s, kept) for s in others)

        return walk.with_programs(kernel, lambda _, each: kept(each.body))

    ready = [each for each in kernel.launches[0].semaphores if "ready" in each.name]
    assert ready and check(kernel, {}).status == "proved"
    assert all(check(without(each), {}).status != "proved" for each in ready)


def test_a_loop_stays_one_and_weights_are_fetched_apart():
    derivation = derived(layers)
    (launch,) = derivation.kernel.launches
    loads = {p.name.partition("_")[0]: {t.name for t in walk.find(p.body, ir.Tensor)} for p in launch.programs}
    assert len(walk.find([p.body for p in launch.programs], ir.Matmul)) == 1 and agrees(layers)
    assert loads["fetch"] == {"x", "w"} and loads["fetch"].isdisjoint(loads["read"])
    assert not walk.find(launch.programs[0].body, ir.SemaphoreWait)


@pytest.mark.parametrize("fuse", [None, False])
@pytest.mark.parametrize("body", [then_product, layers])
@pytest.mark.slow
def test_predicted_bytes_are_those_that_are_counted(body, fuse):
    derivation = derived(body, fuse=fuse)
    assert derivation.traffic() == predict(derivation.kernel, derivation.mesh).dram_bytes
    assert (derivation.traffic()[1] == 16 * 32 * 4) == (fuse is None)


@pytest.mark.parametrize(
    ("body", "mesh", "fuse", "launches", "words"),
    [
        (then_product, "n150", False, 2, "asks for none"),
        (layers, "n150", False, 10, "asks for none"),
        (then_product, "generic", None, 2, "a CPU's caches"),
        (then_product, "generic", True, 1, "one launch"),
        (layers, "generic", None, 1, "a loop of 4 iterations"),
    ],
)
@pytest.mark.slow
def test_the_mapping_and_the_machine_decide(body, mesh, fuse, launches, words):
    derivation = derived(body, mesh, fuse=fuse)
    assert len(derivation.kernel.launches) == launches and words in derivation.account
    assert agrees(body, mesh=mesh, mapping=GRID | {"fuse": fuse})


def test_stages_share_rings_when_those_run_out_and_else_stay_apart():
    kernel, mesh = program(two_products).kernel, find_mesh("n150")
    roomy, short, shorter = (derive(kernel, replace(mesh, max_rings=most), GRID) for most in (32, 9, 5))
    assert len(short.kernel.launches) == 1 and len(short.kernel.launches[0].rings) < len(roomy.kernel.launches[0].rings)
    assert len(shorter.kernel.launches) > 1 and "circular buffers, and a core has 5" in shorter.account
    assert [check(each.kernel, {}).status for each in (short, shorter)] == ["proved"] * 2


def test_a_fuse_that_is_no_bool_is_refused():
    with pytest.raises(cl.ArgumentError, match="`fuse` is True or False"):
        derived(same_tiles, fuse="yes")


@pytest.mark.slow
def test_the_derived_python_runs(tmp_path):
    (path := tmp_path / "fused.py").write_text(derived(layers).source)
    kernel, rng = runpy.run_path(str(path))["chain"], np.random.default_rng(0)
    tensors = [rng.integers(0, 9, [size.value for size in t.shape]).astype("f") for t in derived(layers).kernel.tensors]
    want = np.empty_like(tensors[2])
    T.compile(program(layers), mapping="serial")(*tensors[:2], want)
    kernel(*tensors)
    assert np.array_equal(tensors[2], want) and cl.check(kernel, *tensors).status == "proved"


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in (*range(2, 12), 56, 1700, 2999))]
)
def test_random_chains(seed, target):
    assert attempt(campaign.generate("chains", seed), {"target": target}) is None


def pointwise_then_product(x, up, down):
    return ops.linear(ops.gelu(x), up)


def two_layers(x, up, down):
    return ops.linear(ops.linear(x, up, activation="relu"), down)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(32, 32, 64), large((200, 96, 256))])
@pytest.mark.parametrize("body", [pointwise_then_product, two_layers])
def test_no_intermediate_reaches_the_chips_dram(body, sizes):
    def model(x, up, down):
        m, k, n = T.const("m, k, n")
        x: T.Tensor((m, k), T.bfloat16)
        up: T.Tensor((n, k), T.bfloat16)
        down: T.Tensor((k, n), T.bfloat16)
        return body(x, up, down)

    m, k, n = sizes
    tensors = [normal(*shape, dtype=BF16) for shape in ((m, k), (n, k), (k, n))]
    with cl.device_traffic() as traffic:
        got = T.jit(model, target=TARGET)(*tensors)
    assert error(got, body(*(x.astype(np.float32) for x in tensors))) < 1e-2
    assert 0 < traffic.dram_written <= traffic.from_device == 2 * -(-m // 32) * 32 * got.shape[1]


@pytest.mark.slow
def test_an_intermediate_in_dram_ends_in_zeros_whatever_lay_there():
    def through(width, x):
        @T.prim_func
        def chain(x: T.Tensor((32, 32)), out: T.Tensor((32, 32))):
            between = T.alloc_global((32, width), T.float32)
            move(x, between, (32, 32))
            with T.Kernel(1):
                tile = T.alloc_shared((32, 32), T.float32)
                T.copy(between[0, 0], tile)
                T.copy(tile, out)

        T.compile(chain, target=TARGET, mapping={"fuse": False})(x, out := np.full_like(x, np.nan))
        return out

    x = normal(32, 32)
    assert np.array_equal(through(32, x), x) and np.array_equal(through(20, x), x * (np.arange(32) < 20))


@pytest.mark.slow
def test_a_fused_launch_leaves_room_for_the_back_ends_blocks():
    def askew(x, out):
        """The back end copies operands that do not start on a tile."""
        with T.Kernel(2) as b:
            tile, product = T.alloc_shared((160, 320), T.float32), T.alloc_fragment((320, 160), T.float32)
            T.copy(x[b * 160, 0], tile)
            T.clear(product)
            T.gemm(tile[:, 3:163], tile[:, 5:165], product[1:161, :])
            T.copy(product, out[0, b * 160])

    @T.prim_func
    def chain(x: T.Tensor((320, 320)), out: T.Tensor((320, 320))):
        between = T.alloc_global((320, 320), T.float32)
        askew(x, between)
        askew(between, out)

    compiled = T.compile(chain, mesh="n150", mapping={"fuse": True}).lower(*normal(2, 320, 320)).compiled
    greedy = Compiled(derive(chain.kernel, compiled.mesh, {"fuse": True}).kernel, compiled.settings, compiled.mesh)
    assert [fullest_memory(each.on_chip, each.mesh).overflows for each in (greedy, compiled)] == [True, False]
