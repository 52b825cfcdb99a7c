"""What only Blackhole has, and a sample of the rest. CORELANE_TEST_CHIP=blackhole runs all this folder on it."""

import warnings

import numpy as np
import pytest
from blockwise import blockwise, poisoned
from wormhole_harness import BF16, TARGET, error, example, needs_libttsim, normal

import corelane as cl


@pytest.fixture(autouse=True)
def a_blackhole(monkeypatch):
    if TARGET != "blackhole":
        monkeypatch.setenv("CORELANE_BLACKHOLE", "wolfpine")


@cl.kernel(grid=(1, 1))
def one(out):
    @cl.datamovement
    def write():
        out[0] = 1


@pytest.mark.parametrize(("target", "mesh"), [("wormhole", "blackhole"), ("wormhole", "p100a"), ("blackhole", "n300")])
def test_the_other_chips_mesh_draws_a_warning(target, mesh, monkeypatch):
    monkeypatch.setenv("CORELANE_WORMHOLE", "wolfpine")
    with pytest.warns(cl.KernelWarning, match=f"but the code is for {target.title()}"):
        one.using(target=target, mesh=mesh)(poisoned(1, np.int32))


@pytest.mark.parametrize("mesh", ["p150", "generic"])
def test_other_meshes_do_not(mesh):
    with warnings.catch_warnings(action="error"):
        one.using(target="blackhole", mesh=mesh)(out := poisoned(1, np.int32))
    assert out[0] == 1


@needs_libttsim
def test_the_other_chips_simulator_is_refused(monkeypatch):
    other = "blackhole" if TARGET == "wormhole" else "wormhole"
    monkeypatch.setenv(f"CORELANE_{other.upper()}", "libttsim")
    with pytest.raises(cl.DeviceError, match=f"does not simulate a {other.title()}: it is a {TARGET.title()}"):
        one.using(target=other)(poisoned(1, np.int32))


@pytest.mark.slow
def test_a_multicast_matmul():
    a, b, out = normal(60, 70, dtype=BF16), normal(70, 50, dtype=BF16), poisoned((60, 50), np.float32)
    example("matmul")["matmul"].using(target="blackhole", grid=(2, 2))(a, b, out, 32, 32, 32)
    assert error(out, a.astype(float) @ b.astype(float)) < 1e-3


def test_comparisons_take_minus_zero_for_zero():
    def order(x, y):
        return sum(test.astype(cl.int32) << bit for bit, test in enumerate((x < y, x <= y, x == y, x < 0, x >= 0)))

    x, y = np.float32([-0.0, 0.0, -0.0, -1, 1]), np.float32([0.0, -0.0, -0.0, 0, 0])
    assert (blockwise(order, x, y, target="blackhole") == blockwise(order, x, y, target="interpreter")).all()


@pytest.mark.slow
def test_every_way_into_dst():
    def mixed(a, b):
        product = cl.where(cl.iota(a.shape, 0) < cl.iota(a.shape, 1), a @ b.T, a.T)
        return cl.math.exp(product - product.max(axis=1, keepdims=True)).astype(cl.bfloat16)

    a, b = normal(2, 32, 32, dtype=BF16)
    assert error(*(blockwise(mixed, a, b, target=target) for target in ("blackhole", "interpreter"))) < 1e-2


@pytest.mark.slow
def test_a_row_of_cores_spans_two_columns_of_other_tiles():
    @cl.kernel(grid=(1, 9), target="blackhole")
    def spread(x, out):
        ring = cl.CircularBuffer((40,), x.dtype)

        @cl.datamovement
        def move():
            with ring.reserve() as slot:
                cl.shared_load(x[8:48], slot, across="row")  # 32 bytes into a page, where DRAM reads agree modulo 64
            with ring.wait() as slot:
                cl.copy(slot, out[cl.core()[1]]).wait()

    x, out = normal(50), poisoned((9, 40), np.float32)
    spread(x, out)
    assert (out == x[8:48]).all()


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "seed"), [("compute", 1), ("movement", 0), ("movement", 2)])
def test_fuzzed_programs(kind, seed):
    from fuzz.campaign import generate

    generate(kind, seed).check(target="blackhole", fidelity="float32")
