"""Storage formats in kernels. The fuzzer's `formats` generator varies the rest."""

import runpy

import ml_dtypes
import numpy as np
import pytest
import torch
from blockwise import blockwise
from format_rules import GROUPS, awkward

import corelane as cl
import corelane.tile
import corelane.tile.language as T


@cl.kernel(grid=(1, 1))
def convert(x, out):
    xs, results = (cl.CircularBuffer(t.shape, t.dtype, depth=1) for t in (x, out))

    @cl.datamovement
    def move():
        with xs.reserve() as slot:
            cl.copy(x, slot).wait()
        with results.wait() as result:
            cl.copy(result, out).wait()

    @cl.compute
    def compute():
        with xs.wait() as slot, results.reserve() as result:
            result.store(slot)


def zeros(shape, dtype):
    return cl.Packed(np.zeros(shape), dtype)


@pytest.mark.parametrize("name", GROUPS)
def test_a_kernel_packs_the_bytes_that_the_host_does(name, target):
    x = awkward(np.random.default_rng(0), (48, 64), span=110)
    x[0, :4], x[1, 40], x[2, 0], x[3] = [1e-39, -0.0, 3e38, -3e38], np.nan, -np.inf, x[3].clip(-1, 1) * 1e-38
    out, want = cl.Packed(np.ones_like(x), name), cl.Packed(x, name)
    convert.using(target=target)(x, out)
    np.testing.assert_array_equal(out.codes, want.codes)
    np.testing.assert_array_equal(out.scales, want.scales)


@pytest.mark.parametrize("name", GROUPS)
def test_a_kernel_unpacks_every_code_under_every_scale(name, target):
    codes = np.tile(np.arange(256, dtype=np.uint8), (256, 1))
    shape = 256, 256 * 8 // getattr(cl, name).bits
    scales = np.arange(256, dtype=np.uint8)[:, None].repeat(shape[1] // GROUPS[name], 1)
    packed = cl.Packed.from_bytes(name, codes, scales if GROUPS[name] > 2 else None)
    out = np.full(shape, 77, np.float32)
    for rows in range(0, 256, 64):
        convert.using(target=target)(packed[rows : rows + 64], out[rows : rows + 64])
    np.testing.assert_array_equal(out, packed.unpack())


def test_other_libraries_four_bit_arrays_are_arguments(target):
    values = np.arange(-8, 8).repeat(4).reshape(8, 8)
    out = np.zeros((8, 16), ml_dtypes.float4_e2m1fn)[:, ::2]
    convert.using(target=target)(values.astype(ml_dtypes.int4).T, out)
    np.testing.assert_array_equal(out.astype(float), values.T.astype(ml_dtypes.float4_e2m1fn).astype(float))
    pairs = torch.zeros((8, 4), dtype=torch.uint8)
    for _ in range(3):  # later launches take a shorter way
        convert.using(target=target)(torch.tensor(values).float(), pairs.zero_().view(torch.float4_e2m1fn_x2))
        np.testing.assert_array_equal(pairs, cl.Packed(values, cl.float4_e2m1).codes)


def test_repeated_launches_follow_the_scales(target):
    kernel, out = convert.using(target=target), np.zeros((2, 32), np.float32)
    tensors = [cl.Packed(np.full((2, 32), 2.0**n), cl.mxfp8) for n in range(4)]
    for n, tensor in enumerate(tensors):
        kernel(tensor, out)
        assert (out == 2**n).all()


def test_a_tensor_may_be_its_own_output_but_not_overlap_another(target):
    whole = cl.Packed(np.arange(192.0).reshape(3, 64), cl.bfloat8_b)
    before = whole.unpack()
    convert.using(target=target)(whole, whole)
    convert.using(target=target, check="run")(whole[:1], whole[2:])
    np.testing.assert_array_equal(whole.unpack(), before[[0, 1, 0]])
    with pytest.raises(cl.ArgumentError, match="overlap in part"):
        convert.using(target=target)(whole[:2], whole[1:])


@pytest.mark.parametrize(("rows", "columns"), [(1, 32), (32, 1), (16, 32)])
@pytest.mark.parametrize(("left", "right"), [("int8", "int4"), ("float16", "uint4"), ("mxfp8", "mxfp4")])
def test_products(left, right, rows, columns, target):
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 5, (rows, 64)), rng.integers(0, 5, (columns, 64))
    operands = cl.Packed(a, left) if left in GROUPS else a.astype(left), cl.Packed(b, right)
    got = blockwise(lambda x, y: x @ y.T, *operands, shape=(rows, columns), dtype=np.int32, target=target)
    np.testing.assert_array_equal(got, a @ b.T)


def test_single_elements_pads_and_prints(target, capsys):
    @cl.kernel(grid=(1, 1), target=target)
    def pick(x, out):
        @cl.datamovement
        def move():
            for i in range(4):
                out[i] = x.get(0, 11 * i - 1, pad=9)
            held = cl.empty(2, x.dtype)
            cl.copy(x[0, 2:4], held).wait()
            print(held)

    out = np.zeros(4, np.float32)
    pick(cl.Packed(np.arange(30)[None] % 7, cl.int4), out)
    assert out.tolist() == [9, 3, 0, 9] and capsys.readouterr().out == "[2 3]\n"


def test_a_start_that_splits_a_group_is_caught_at_run_time(target):
    @cl.kernel(grid=(1, 1), target=target, check=False)
    def window(x, start: cl.int32):
        ring = cl.CircularBuffer(32, x.dtype)

        @cl.datamovement
        def move():
            with ring.reserve() as slot:
                cl.copy(x.at(start), slot).wait()
            with ring.wait():
                pass

    window(zeros(64, cl.bfloat8_b), 16)
    with pytest.raises(cl.BoundsError, match=r"groups of 16 .* starts at 8"):
        window(zeros(64, cl.bfloat8_b), 8)


def _one_element(block):
    block[0, 0] = 1


def _part_of_a_group(block):
    block[:, 8:24] = 1


def _under_a_condition(block):
    for i, j in cl.parallel(4, 32):
        if j > i:
            block[i, j] = 1


def _read_back(block):
    for i, j in cl.parallel(4, 32):
        block[i, j] = 1
        assert block[i, j] == 1


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (_one_element, "written in whole groups"),
        (_part_of_a_group, "takes 16 from 8"),
        (_under_a_condition, "written in whole groups"),
        (_read_back, "written in whole groups"),
        (lambda block: cl.atomic("add", block, (0, 0), 1), "no atomics"),
        (lambda block: cl.matmul(cl.zeros((4, 4)), cl.zeros((4, 32)), out=block), "cannot be packed"),
        (lambda block: block.store(cl.zeros((4, 24), cl.bfloat8_b).sum()), "and it has 24"),
        (lambda block: cl.cast(block[0, 0], cl.int4), "single values do not"),
        (lambda block: cl.iota(8, dtype=cl.int4), "single values do not"),
    ],
)
def test_what_is_refused(body, message):
    def function(block):
        body(block)
        return block

    with pytest.raises(cl.CompileError, match=message) as caught:
        blockwise(function, zeros((4, 32), cl.bfloat8_b), dtype=np.float32)
    assert caught.value.span.file == __file__


def test_capacity_and_traffic_are_counted_packed():
    @cl.kernel(grid=(1, 1), mesh="wormhole")
    def hold(x):
        ring = cl.CircularBuffer(x.shape, x.dtype, depth=1)

        @cl.datamovement
        def move():
            with ring.reserve() as slot:
                cl.copy(x, slot).wait()
            with ring.wait():
                pass

    shape = 1024, 2048  # 2 Mi elements, for 1,464 KiB
    with pytest.raises(cl.CapacityError, match="2,228,224 bytes"):
        cl.check(hold, zeros(shape, cl.bfloat8_b))
    assert not cl.check(hold, zeros(shape, cl.bfloat4_b)).warnings
    assert cl.view(hold, zeros((512, 1024), cl.bfloat4_b))._study.prediction.dram_bytes == (512 * 576, 0)


def test_a_tile_program_returns_a_packed_tensor_and_prints_as_python(target, tmp_path):
    @corelane.tile.jit(target=target)
    def requantise(x):
        x: T.Tensor((64, 128), T.bfloat8_b)
        out = T.empty((64, 128), T.mxfp4)
        with T.Kernel(2, 2) as (p, q):
            for i, j in T.Parallel(32, 64):
                out[p * 32 + i, q * 64 + j] = x[p * 32 + i, q * 64 + j] * 3
        return out

    x = cl.Packed(torch.randn(64, 128), cl.bfloat8_b)
    want = cl.Packed(x.unpack() * 3, cl.mxfp4).unpack()
    assert torch.equal(requantise(x).unpack(), want)
    (script := tmp_path / "derived.py").write_text(requantise.lower(x).compiled.sources["py"])
    out = cl.Packed(torch.zeros(64, 128), cl.mxfp4)
    runpy.run_path(str(script), run_name="__main__")["requantise"](x, out)
    assert torch.equal(out.unpack(), want)
