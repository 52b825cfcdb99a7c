"""A core pays for what it holds, and a Tenstorrent mesh counts as its chip does."""

from contextlib import nullcontext

import ml_dtypes
import numpy as np
import pytest
from wormhole_harness import BF16, TARGET, error, needs_libttsim, normal

import corelane as cl
from corelane.runtime.targets.registry import TARGETS


@cl.kernel(grid=(1, 2), mesh=TARGET)
def two_layers(x, w1, w2, out, both=False):
    """Each core has one layer's weights, and the first passes its result to the second."""
    first, second = (cl.CircularBuffer(w.shape, w.dtype, depth=1) for w in (w1, w2))
    taken = cl.CircularBuffer(x.shape, x.dtype, depth=1)
    made, passed = (cl.CircularBuffer((x.shape[0], w1.shape[1]), x.dtype, depth=1) for _ in range(2))
    result, link = cl.CircularBuffer(out.shape, out.dtype, depth=1), cl.Pipe()

    @cl.datamovement
    def move():
        if cl.core()[1] == 0:
            with first.reserve() as w, taken.reserve() as block:
                cl.copy(w1, w).wait()
                cl.copy(x, block).wait()
            with made.wait() as block:
                link.send(block, (0, 1)).wait()
            if not both:
                return
        with second.reserve() as w, passed.reserve() as block:
            cl.copy(w2, w).wait()
            link.receive(block, (0, 0)).wait()
        with result.wait() as block:
            cl.copy(block, out).wait()

    @cl.compute
    def multiply():
        for stage, (a, b, c) in enumerate([(taken, first, made), (passed, second, result)]):
            if cl.core()[1] == stage:
                with a.wait() as left, b.wait() as right, c.reserve() as product:
                    product.store(left @ right)


def layers():
    weights = normal(512, 1024, dtype=BF16), normal(1024, 512, dtype=BF16)
    return normal(32, 512, dtype=BF16), *weights, np.full((32, 512), np.nan, np.float32)


@pytest.mark.parametrize("name", ["host", pytest.param(TARGET, marks=[needs_libttsim, pytest.mark.slow])])
def test_stages_with_a_mebibyte_of_weights_each(name):
    x, w1, w2, out = layers()
    two_layers.using(target=name)(x, w1, w2, out)
    assert error(out, x.astype(float) @ w1.astype(float) @ w2.astype(float)) < 5e-3


def test_the_view_and_the_back_end_count_one_stage():
    assert "local memory" in (text := repr(cl.view(two_layers, *layers()))) and "1.2" in text.split("local memory")[1]
    job = two_layers.lower(*layers()).compiled.job()
    (note,) = (note for note in TARGETS[TARGET].build(job, False).notes if "L1 are in use" in note)
    assert 1 << 20 < int(note.split()[0].replace(",", "")) < 1300 << 10


def test_the_core_that_holds_too_much_is_named():
    with pytest.raises(cl.CapacityError, match=r"need 2,\d+,\d+ bytes of l1 memory on core \(0, 0\)"):
        two_layers(*layers(), both=True)


@cl.kernel(grid=(1, 1), mesh=TARGET)
def through(x, out):
    ring = cl.CircularBuffer(x.shape, x.dtype)

    @cl.datamovement
    def move():
        with ring.reserve() as block:
            cl.copy(x, block).wait()
        with ring.wait() as block:
            cl.copy(block, out).wait()


@pytest.mark.parametrize(
    ("shape", "dtype", "fits"),
    [
        ((57, 224, 4), ml_dtypes.bfloat16, False),
        ((40, 224, 4), ml_dtypes.bfloat16, True),
        ((512, 512), np.float16, False),
        ((512, 512), ml_dtypes.bfloat16, True),
        ((640, 320), np.int8, False),
        ((32, 32 * 362), ml_dtypes.bfloat16, False),  # it is the code that leaves no room
    ],
)
def test_check_and_view_warn_of_just_what_the_chip_refuses(shape, dtype, fits):
    x, out = np.ones(shape, dtype), np.zeros(shape, dtype)
    for verdict in (cl.check(through, x, out), cl.view(through, x, out).verdict):
        assert verdict.status == "proved" and ["would not fit the chip" in w for w in verdict.warnings] == [True][fits:]
    job = through.lower(x, out).compiled.job()
    if fits:
        TARGETS[TARGET].build(job, False)
        return
    with pytest.raises(cl.CapacityError, match="bytes of L1 on each core"):
        TARGETS[TARGET].build(job, False)
    with pytest.warns(cl.KernelWarning, match="would not fit the chip"):
        through(x, out)
    assert (out == x).all()


@pytest.mark.parametrize(("inner", "fits"), [(448, True), (440, False)])
def test_the_back_ends_scratch_blocks_count_too(inner, fits):
    """A ragged inner size needs a padded copy of each operand."""

    @cl.kernel(grid=(1, 1), mesh=TARGET)
    def product(x: cl.Tensor(placement=cl.placement.replicated(local=True)), out):
        @cl.compute
        def multiply():
            out[0] = (x[:32] @ x.T).sum()

    arguments = np.zeros((1024, inner), BF16), np.zeros(1, np.float32)
    assert bool(cl.check(product, *arguments).warnings) != fits
    with nullcontext() if fits else pytest.raises(cl.CapacityError, match="scratch"):
        TARGETS[TARGET].build(product.lower(*arguments).compiled.job(target=TARGETS[TARGET]), False)
