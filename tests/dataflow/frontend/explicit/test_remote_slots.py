"""Copies into a slot that only the receiver holds."""

import numpy as np
import pytest
from remote_kernels import gather, gather_through_own_slots, parts

import corelane as cl
from corelane.dataflow.analysis.occupancy import holders
from corelane.dataflow.checker.proof import check
from corelane.runtime.driver.verdicts import BUDGET


@pytest.mark.parametrize("kernel", [gather, gather_through_own_slots])
def test_workers_gather_into_the_root(kernel, target):
    x, out = parts()
    assert cl.check(kernel, x, out).status == "proved"
    kernel.using(target=target)(x, out)
    assert (out == x).all()


def test_only_the_root_holds_the_ring():
    kernel = gather.lower(*parts()).compiled.kernel
    (launch,) = kernel.launches
    assert holders(kernel, launch)[launch.rings[0]] == {(0, 0)}


def test_the_timing_model_and_the_page_follow_it(tmp_path):
    short, long = (cl.view(gather, *parts(rounds)) for rounds in (2, 8))
    assert 2 * short.cycles < long.cycles


def test_it_compiles_for_a_gpu():
    compiled = gather.using(target="cuda").lower(*parts()).compiled
    assert compiled.target.build(compiled.job(), listings=False).files


@pytest.mark.parametrize(
    ("mistake", "message"),
    [({"ahead": 1}, "slot 1, which that core has not reserved"), ({"patient": False}, "not (have )?reserved")],
)
def test_a_write_that_is_not_reserved_for_is_refused(mistake, message):
    x, out = parts()
    with pytest.raises(cl.RaceError, match=message):
        gather(x, out, **mistake)
    assert np.isnan(out).all()


def test_a_long_gather_is_proved_within_the_budget():
    x = np.broadcast_to(np.float32(0), (5000, 4, 32))
    for ahead, status in ((0, "proved"), (1, "faulty")):
        kernel = gather.lower(x, np.empty(x.shape, np.float32), ahead).compiled.kernel
        assert check(kernel, budget=BUDGET // 10).status == status


def test_a_slot_that_was_only_lent_holds_nothing():
    with pytest.raises(cl.ProtocolError, match="read before it is written"):
        gather_through_own_slots(*parts(), everyone_reads=True)


@pytest.mark.parametrize(
    "misuse",
    [lambda block, x: cl.copy(x[0, 0], block).wait(), lambda block, x: print(block[0])],
    ids=["written", "read"],
)
def test_a_remote_block_is_not_this_cores(misuse):
    @cl.kernel(grid=(1, 1))
    def kernel(x):
        ring = cl.CircularBuffer((32,), x.dtype)

        @cl.datamovement
        def move():
            misuse(ring.remote(0), x)

    with pytest.raises(cl.CompileError, match=r"`ring.remote\(\)` names a block on other cores"):
        kernel(parts()[0])
