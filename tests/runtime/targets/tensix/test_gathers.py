"""Copies into a slot that only the receiver holds."""

import pytest
from remote_kernels import gather, gather_through_own_slots, parts
from wormhole_harness import TARGET


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [gather, gather_through_own_slots])
def test_workers_gather_into_the_root(kernel):
    x, out = parts(4)
    kernel.using(target=TARGET)(x, out)
    assert (out == x).all()
