"""Every fault names its parties, and says what to change."""

import numpy as np
import pytest
from faulty_kernels import arguments, broadcast
from interleavings import Program

import corelane as cl
from corelane.dataflow.checker.proof import check


@pytest.mark.parametrize(
    ("mistake", "columns", "line", "advice"),
    [
        ("no signal", [1, 2], "sent.wait", "Nothing ever sets or increments `sent`"),
        ("too few", [2], "sent.wait", "No signal of `sent` reaches core (0, 2)"),
        ("no wait", [1], "blocks.reserve()", "`sent` is signalled at "),
        ("too many", [0], "sent.set", "Skip this on the cores at the edge"),
        ("late use", [1, 1], "cl.copy(block, out", "A block is yours"),
        ("extra pop", [2], "blocks.pop()", "Each pop needs a wait"),
        ("assert", [2], "assert me", ""),
    ],
)
def test_the_cause_is_named(mistake, columns, line, advice):
    error = cl.check(broadcast, *arguments(mistake)).error
    culprits = error.sites[: error.cycle or None]
    assert [site.event.core[1] for site in culprits] == columns
    assert line in culprits[0].event.statement.span.excerpt() and advice in str(error)


def test_no_fault_of_the_random_programs_lacks_parties_or_advice():
    errors = list(filter(None, (check(Program(seed).kernel()).error for seed in range(150))))
    assert len({type(error) for error in errors}) == 3
    for error in errors:
        assert error.sites[0].event.statement.span == error.span and error.hint, error


def test_a_cycle_of_empty_buffers_and_a_bad_index_say_what_to_change():
    @cl.kernel(grid=(1, 1))
    def mutual(x):
        there, back = cl.CircularBuffer((4,), x.dtype), cl.CircularBuffer((4,), x.dtype)

        @cl.datamovement
        def ping():
            with back.wait(), there.reserve() as block:
                cl.copy(x.block(0), block).wait()

        @cl.datamovement
        def pong():
            with there.wait(), back.reserve() as block:
                cl.copy(x.block(0), block).wait()

    @cl.kernel(grid=(1, 2), target="interpreter")
    def beyond(x):
        @cl.compute
        def pick():
            block = cl.zeros((4,), x.dtype)
            x[cl.core()[1]] = block[x[2 + cl.core()[1]]]

    assert "push its block before it waits" in str(cl.check(mutual, np.zeros(4, np.int32)).error)
    with pytest.raises(cl.BoundsError, match="Bound the value") as raised:
        beyond(np.array([0, 0, 1, 9], np.int32))
    assert raised.value.sites[0].event.core == (0, 1)
