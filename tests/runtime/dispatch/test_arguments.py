import numpy as np
import pytest
import torch
from blockwise import poisoned

import corelane as cl
from examples.elementwise import multiply_add


@cl.kernel(grid=(2, 2))
def scale(x: cl.Tensor(("rows", "columns")), out: cl.Tensor(("rows", "columns"), cl.float32), by: cl.float32):
    inputs, results = cl.CircularBuffer((4, 8), x.dtype), cl.CircularBuffer((4, 8), out.dtype)

    @cl.datamovement
    def move():
        for i, j in cl.distribute(x, (4, 8)):
            with inputs.reserve() as block:
                cl.copy(x.block(i, j), block).wait()
            with results.wait() as result:
                cl.copy(result, out.block(i, j)).wait()

    @cl.compute
    def multiply():
        for _ in cl.distribute(x, (4, 8)):
            with inputs.wait() as block, results.reserve() as result:
                result.store(block * by)


class Foreign:
    """A tensor that speaks only DLPack."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)


def test_dynamic_sizes_and_scalars_compile_once(target):
    kernel = scale.using(target=target)
    for n, shape in enumerate([(5, 9), (1, 30), (17, 1), (0, 3), (40, 40)]):
        x, out = np.random.default_rng(n).random(shape, np.float32), poisoned(shape, np.float32)
        kernel(x, out, by=n / 2)
        np.testing.assert_array_equal(out, x * np.float32(n / 2))
    assert len(kernel._variants.compiled) == 1


@pytest.mark.parametrize("wrap", [lambda t: t, Foreign, torch.nn.Parameter])
def test_strided_tensors_are_written_in_place(wrap, target):
    x, backing = torch.randn(9, 6).bfloat16().T, torch.full((12, 20), -1.0)
    scale.using(target=target)(wrap(x), wrap(backing[::2, 1:19:2]), 2)
    assert torch.equal(backing[::2, 1:19:2], x.float() * 2)
    assert (backing[1::2] == -1).all() and (backing[:, ::2] == -1).all()


def test_any_rank_and_negative_strides(target):
    a, b, c = np.random.default_rng(0).integers(-9, 9, (3, 2, 3, 5, 7))

    @cl.kernel(grid=(2, 2), target=target)
    def move(x, out):
        @cl.datamovement
        def through_scratch():
            block = cl.empty((2, 4, 4), x.dtype)
            for at in cl.distribute(x, block.shape):
                cl.copy(x.block(*at), block).wait()
                cl.copy(block, out.block(*at)).wait()

    for source in (a[:, ::-1, :, ::-1], b.transpose(1, 3, 0, 2), np.broadcast_to(c[0, 0, 0], c.shape)):
        out = poisoned(source.shape, source.dtype)
        move(source, out)
        np.testing.assert_array_equal(out, source)


def read_only(array):
    array.flags.writeable = False
    return array


ONES = np.ones((4, 4), np.float32)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (lambda out: (ONES, out.view(np.int32), 1), "`out` must be float32, not int32"),
        (lambda out: (ONES, out[:3], 1), "`x` makes rows 4"),
        (lambda out: (ONES[0], out, 1), "`x` must have 2 dimensions"),
        (lambda out: (ONES, read_only(out[:]), 1), "`out`, which is read-only"),
        (lambda out: (ONES, Foreign(read_only(out[:])), 1), "`out`, which is read-only"),
        (lambda out: (ONES, torch.from_numpy(out)[0].expand(4, 4), 1), "elements share memory"),
        (lambda out: (torch.ones(4, 4, device="meta"), out, 1), "different devices: `x` on meta"),
        (lambda out: (ONES.astype(np.complex64), out, 1), "`x`: unsupported dtype complex64"),
        (lambda out: (ONES.astype(">f4"), out, 1), "byte-swapped"),
        (lambda out: (torch.ones(4, 4).to_sparse(), out, 1), "not a plain strided tensor"),
        (lambda out: (ONES.tolist(), out, 1), "a list is not a NumPy, torch or DLPack tensor"),
        (lambda out: (ONES, out, "2"), "`by` must be a number"),
        (lambda out: (ONES, out), "missing a required argument: 'by'"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_written(arguments, words):
    out = np.zeros((4, 4), np.float32)
    scale(ONES, out.copy(), 1)  # a good call first, so that the quick path is the one tested
    with pytest.raises(cl.ArgumentError, match=words) as caught:
        scale(*arguments(out))
    assert str(caught.value).startswith(__file__) and not out.any()


@pytest.mark.parametrize(
    ("settings", "block", "error", "words"),
    [
        ({}, (512, 512), cl.CapacityError, "need 8,388,608 bytes of local memory"),
        ({"grid": (1000, 1000)}, (4, 4), cl.CapacityError, "the limit is 4,096"),
        ({"grid": (0, 2)}, (4, 4), cl.CompileError, "positive integer"),
        ({"target": "tpu"}, (4, 4), cl.ArgumentError, "unknown target"),
        ({"threads": 0}, (4, 4), cl.ArgumentError, "number of threads"),
        ({"thread": 2}, (4, 4), cl.ArgumentError, "no setting `thread`"),
    ],
)
def test_a_bad_setting_is_refused(settings, block, error, words):
    out = np.zeros((4, 4), np.float32)
    with pytest.raises(error, match=words):
        multiply_add.using(**settings)(ONES, ONES, ONES, out, block)
    assert not out.any()


def test_a_repeated_call_is_not_mistaken_for_a_different_one():
    kernel, (a, b, c) = multiply_add.using(grid=(1, 1)), torch.randn(3, 8, 8)
    square, oblong = (4, 4), (8, 2)
    calls = [(a, square)] * 3 + [(a.T, square)] * 3 + [(a.double(), square), (a.T, oblong), (a.numpy(), oblong)]
    for first, block in calls:
        out = torch.full((8, 8), torch.nan)
        kernel(first, b, c, out, block)
        torch.testing.assert_close(out, torch.as_tensor(first).float() * b + c)
