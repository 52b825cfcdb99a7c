"""Kernels on real ttnn tensors, against NumPy. `make ttnn-test` sets up a Python that has ttnn, and a simulator."""

import importlib.metadata
from functools import partial
from itertools import product

import numpy as np
import pytest
from format_rules import awkward
from wormhole_harness import error, example, needs_libttsim, normal

import corelane as cl
import corelane.tile as T
from corelane.runtime.targets.tensix.metalium import devices

try:
    importlib.metadata.version("ttnn")
except importlib.metadata.PackageNotFoundError:
    pytest.skip("needs the real ttnn: see `make ttnn-test`", allow_module_level=True)

import ttnn

pytestmark = pytest.mark.filterwarnings("ignore:.*matrix unit cuts float32")


@pytest.fixture(scope="module")
def device(simulator):
    device = ttnn.open_device(device_id=0)
    yield device
    ttnn.close_device(device)


def put(device, values, dtype=ttnn.bfloat16, memory=ttnn.DRAM_MEMORY_CONFIG, layout=ttnn.TILE_LAYOUT):
    return ttnn.to_device(ttnn.Tensor(values.ravel().tolist(), list(values.shape), dtype, layout), device, memory)


def get(tensor):
    return np.array(ttnn.from_device(tensor).to_list())


def small(*shape, seed=0):
    """Integers that every type holds."""
    return np.random.default_rng([seed, *shape]).integers(-3, 4, shape).astype(float)


def sharded(kind, grid, shard, orientation="ROW_MAJOR", memory="L1", first=(0, 0)):
    corners = (ttnn.CoreCoord(first[1] + x, first[0] + y) for y, x in ((0, 0), (grid[0] - 1, grid[1] - 1)))
    spec = ttnn.ShardSpec(
        ttnn.CoreRangeSet([ttnn.CoreRange(*corners)]), shard, getattr(ttnn.ShardOrientation, orientation)
    )
    return ttnn.MemoryConfig(
        getattr(ttnn.TensorMemoryLayout, f"{kind}_SHARDED"), getattr(ttnn.BufferType, memory), spec
    )


@cl.kernel(grid=(1, 2))
def double(x, out, block=(32, 32), pad=None):
    loaded, done = cl.CircularBuffer(block, x.dtype), cl.CircularBuffer(block, out.dtype)
    blocks = cl.distribute(out, block)

    @cl.datamovement
    def read():
        for at in blocks:
            with loaded.reserve() as slot:
                cl.copy(x.block(*at), slot, pad=pad).wait()

    @cl.compute
    def compute():
        for _ in blocks:
            with loaded.wait() as slot, done.reserve() as result:
                result.store(slot * 2)

    @cl.datamovement
    def write():
        for at in blocks:
            with done.wait() as slot:
                cl.copy(slot, out.block(*at)).wait()


def test_it_alternates_with_a_matmul_and_is_uploaded_once(device):
    x, w = small(32, 64), small(64, 64) / 4
    hidden, weights, want = put(device, x), put(device, w), x
    # wolfpine lacks the packer's accumulation, which ttnn would use.
    exact = ttnn.WormholeComputeKernelConfig(math_fidelity=ttnn.MathFidelity.HiFi4, packer_l1_acc=False)
    for step in range(2):
        with cl.device_traffic() as traffic:
            double(hidden, out := put(device, np.full_like(x, 99)))
        assert (traffic.dram_read, traffic.dram_written, traffic.code > 0) == (4096, 4096, step == 0)
        hidden = ttnn.matmul(out, weights, compute_kernel_config=exact, core_grid=ttnn.CoreGrid(y=1, x=1))
        want = 2 * want @ w
    assert np.linalg.norm(get(hidden) - want) < 2e-2 * np.linalg.norm(want)


@needs_libttsim
def test_neither_side_is_changed_by_what_the_other_leaves_in_the_tensix_unit(device):
    matmul = example("matmul")["matmul"].using(grid=(1, 1))
    x, w = (put(device, normal(128, 128, seed=seed)) for seed in range(2))
    wide, narrow = put(device, normal(128, 128), ttnn.float32), put(device, normal(128, 128), ttnn.bfloat8_b)

    def written(dtype, kernel, *arguments, blocks=()):
        kernel(*arguments, out := put(device, np.zeros((128, 128)), dtype), *blocks)
        return out

    theirs = [
        partial(ttnn.matmul, x, w),
        partial(ttnn.matmul, x, narrow, dtype=ttnn.bfloat8_b),
    ]
    ours = [
        partial(written, ttnn.float32, double, wide),
        partial(written, ttnn.bfloat8_b, double, narrow),
        partial(written, ttnn.bfloat16, matmul, x, w, blocks=(128, 128, 64)),
    ]
    first = {}
    for step in [*theirs, *(step for pair in product(ours, theirs) for step in pair)]:
        np.testing.assert_array_equal(result := get(step()), first.setdefault(step, result))
    assert max(error(first[step], get(x) @ get(w)) for step in (theirs[0], ours[2])) < 2e-2
    assert error(first[theirs[1]], get(x) @ get(narrow)) < 3e-2


LAYOUTS = {
    "ragged": ((40, 70), {}),
    "float32, in three dimensions": ((2, 33, 64), {"dtype": ttnn.float32}),
    "bfloat8_b": ((40, 80), {"dtype": ttnn.bfloat8_b}),
    "bfloat4_b, by width": ((32, 128), {"dtype": ttnn.bfloat4_b, "memory": sharded("WIDTH", (1, 2), [32, 64])}),
    "a vector": ((70,), {}),
    "interleaved in L1": ((320, 320), {"memory": ttnn.L1_MEMORY_CONFIG}),
    "by height": ((160, 64), {"memory": sharded("HEIGHT", (1, 3), [64, 64], first=(2, 1))}),
    "by height, down the columns": ((128, 32), {"memory": sharded("HEIGHT", (2, 2), [32, 32], "COL_MAJOR")}),
    "by width": ((40, 150), {"memory": sharded("WIDTH", (3, 1), [64, 64])}),
    "by block": ((128, 160), {"memory": sharded("BLOCK", (2, 3), [64, 64])}),
    "by block, down the columns": ((128, 96), {"memory": sharded("BLOCK", (3, 2), [64, 32], "COL_MAJOR")}),
    "by width in DRAM": ((64, 192), {"memory": sharded("WIDTH", (1, 3), [64, 64], memory="DRAM")}),
    "rows": ((35, 50), {"layout": ttnn.ROW_MAJOR_LAYOUT}),
    "rows of int32": ((3, 37), {"layout": ttnn.ROW_MAJOR_LAYOUT, "dtype": ttnn.int32}),
    "rows, by block": ((40, 96), {"layout": ttnn.ROW_MAJOR_LAYOUT, "memory": sharded("BLOCK", (2, 2), [20, 48])}),
}


@needs_libttsim
@pytest.mark.parametrize("name", LAYOUTS)
def test_tensors_are_read_and_written_where_they_lie(device, name):
    shape, settings = LAYOUTS[name]
    x = small(*shape).astype(int if settings.get("dtype") == ttnn.int32 else float)
    plain = {"dtype": settings.get("dtype", ttnn.bfloat16)}
    given, between, out = (
        put(device, x, **settings),
        put(device, 0 * x + 99, **plain),
        put(device, 0 * x + 99, **settings),
    )
    block = (1, 32, 32)[-len(shape) :]
    double(given, between, block)
    np.testing.assert_array_equal(get(between), 2 * x)
    double(between, out, block)
    np.testing.assert_array_equal(get(out), 4 * x)


@needs_libttsim
def test_the_padding_is_neither_trusted_nor_changed(device):
    x = ttnn.Tensor(small(20, 20).ravel().tolist(), [20, 20], ttnn.bfloat16, ttnn.TILE_LAYOUT, pad_value=5.0)
    whole, ragged = put(device, small(32, 32)), put(device, small(20, 20))
    double(ttnn.to_device(x, device), whole, pad=1)
    np.testing.assert_array_equal(get(whole), np.pad(2 * small(20, 20), (0, 12), constant_values=2))
    double(whole, ragged)
    double(ttnn.reshape(ragged, ttnn.Shape([32, 32]), ttnn.Shape([32, 32])), whole)
    np.testing.assert_array_equal(get(whole), np.pad(8 * small(20, 20), (0, 12)))


BY_HEIGHT = cl.placement.mesh_as_line(0, local=True)


@cl.kernel(grid=(1, 2))
def swap_and_add(x: cl.Tensor(placement=BY_HEIGHT), y: cl.Tensor(placement=BY_HEIGHT), step: cl.float32):
    """Two launches, and a pipe."""
    ours, theirs, link = cl.CircularBuffer(x.shape, x.dtype, 1), cl.CircularBuffer(x.shape, x.dtype, 1), cl.Pipe()
    other = (0, 1 - cl.core()[1])

    @cl.datamovement
    def exchange():
        with ours.reserve() as sent, theirs.reserve() as received:
            cl.copy(x, sent).wait()
            arriving = link.receive(received, other)
            link.send(sent, other).wait()
            arriving.wait()

    @cl.compute
    def keep():
        with ours.wait(), theirs.wait() as received:
            y.store(received)

    cl.next_launch()

    @cl.compute
    def add():
        y.store(y + x * step)


@pytest.mark.parametrize("dtype", [ttnn.bfloat16, pytest.param(ttnn.bfloat8_b, marks=needs_libttsim)], ids=str)
def test_shards_in_place_with_a_pipe_and_two_launches(device, dtype):
    memory, x = sharded("HEIGHT", (1, 2), [32, 32]), small(64, 32)
    given, y = put(device, x, dtype, memory), put(device, 0 * x, dtype, memory)
    with cl.device_traffic() as traffic:
        swap_and_add(given, y, 3.0)
    np.testing.assert_array_equal(get(y), np.roll(x, 32, 0) + 3 * x)
    assert traffic.dram_read == traffic.dram_written == 0
    for other in (ttnn.DRAM_MEMORY_CONFIG, sharded("HEIGHT", (2, 1), [32, 32])):
        with pytest.raises(cl.ArgumentError, match=r"does not lie as \(64, 32\) as mesh_as_line\(0, local=True\)"):
            swap_and_add(put(device, x, dtype, other), y, 3.0)


@needs_libttsim
def test_tile_programs_return_ttnn_tensors(device):
    @T.jit
    def matmul(a, b):
        a: T.Tensor((70, 64), "bfloat16")
        b: T.Tensor((64, 40), "bfloat16")
        out = T.empty((70, 40), "float32")
        with T.Kernel(2, 3) as (j, i):
            acc = T.alloc_fragment((32, 32), "float32")
            T.gemm(a[i * 32 : i * 32 + 32, :], b[:, j * 32 : j * 32 + 32], acc, clear_accum=True)
            T.copy(acc, out[i * 32, j * 32])
        return out

    @T.prim_func
    def negate(X: T.MeshTensor((64, 32), BY_HEIGHT, (1, 2)), Y: T.MeshTensor((64, 32), BY_HEIGHT, (1, 2))):
        with T.Kernel():
            for i, j in T.Parallel(32, 32):
                Y[i, j] = -X[i, j]

    a, b = small(70, 64), small(64, 40)
    result = matmul(put(device, a), put(device, b))
    assert isinstance(result, ttnn.Tensor) and result.dtype == ttnn.float32
    np.testing.assert_array_equal(get(result), a @ b)
    memory = sharded("HEIGHT", (1, 2), [32, 32])
    result = T.compile(negate, out_idx=1)(put(device, small(64, 32), ttnn.float32, memory))
    assert result.memory_config().shard_spec == memory.shard_spec
    np.testing.assert_array_equal(get(result), -small(64, 32))


@cl.kernel(grid=(1, 2), check=False)
def troubled(x, what):
    ring, never = cl.CircularBuffer((32, 32), x.dtype), cl.Semaphore()

    @cl.datamovement
    def read():
        if what == "hang":
            never.wait(cl.core()[1])
        assert what != "assert" or x[0, 0] + cl.core()[1] < 1, "too large"
        with ring.reserve() as slot:
            cl.copy(x, slot).wait()

    @cl.compute
    def show():
        with ring.wait() as slot:
            if what == "print" and cl.core()[1] == 1:
                print("twice the corner:", (slot * 2)[0, 1:3])


@pytest.mark.parametrize("what", ["print", "assert", pytest.param("hang", marks=needs_libttsim)])
def test_prints_and_errors_leave_the_device_usable(device, what, capsys):
    values = np.arange(1024.0).reshape(32, 32) % 8
    x = put(device, values)
    if what == "print":
        troubled(x, what)
        assert "twice the corner: [2. 4.]" in capsys.readouterr().out
    else:
        kind, words = {"assert": (cl.DeviceError, "too large"), "hang": (cl.DeadlockError, "semaphore `never`")}[what]
        with pytest.raises(kind, match=words) as caught:
            troubled(x, what)
        assert __file__ in str(caught.value) and "(0, 1)" in str(caught.value)
    double(x, x)
    np.testing.assert_array_equal(get(x), 2 * values)


@needs_libttsim
def test_what_is_refused(device, monkeypatch):
    x = put(device, small(32, 32))
    for arguments, words in [
        ((x, np.zeros((32, 32), np.float32)), "`out` is not a ttnn tensor"),
        ((ttnn.from_device(x), x), "not on a device"),
        ((put(device, np.ones((32, 32), int), ttnn.uint16), x), "holds uint16"),
    ]:
        with pytest.raises(cl.ArgumentError, match=words) as caught:
            double(*arguments)
        assert str(caught.value).startswith(__file__)
    filler = ttnn.allocate_tensor_on_device(
        ttnn.Shape([1024, 512]), ttnn.bfloat16, ttnn.TILE_LAYOUT, device, sharded("HEIGHT", (1, 1), [1024, 512])
    )
    with pytest.raises(cl.CapacityError, match="ttnn's firmware and tensors leave less"):
        double(x, x, (256, 256))
    del filler
    devices.library.cache_clear()
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.99.0")
    with pytest.raises(cl.DeviceError, match=r"runs inside ttnn 0\.81\.1, and this is ttnn 0\.99\.0"):
        double(x, x)


def in_faces(plane, tiles):
    """A row for each tile, with its four faces one after the other."""
    return plane.reshape(tiles, 2, 16, tiles, 2, -1).transpose(0, 3, 1, 4, 2, 5).reshape(tiles * tiles, -1)


@pytest.mark.parametrize("name", ["bfloat8_b", "bfloat4_b"])
def test_block_floats_have_ttnns_bytes_and_values(name, device):
    """ttnn packs them on the host, but first asks the chip for the size of a tile."""
    x = awkward(np.random.default_rng(0), (256, 256), span=100)
    theirs, ours = (
        ttnn.Tensor(x.ravel().tolist(), list(x.shape), getattr(ttnn, name), ttnn.TILE_LAYOUT),
        cl.Packed(x, name),
    )
    stored = np.from_dlpack(theirs.host_buffer().get_shard(ttnn.MeshCoordinate(0, 0))).tobytes()
    assert stored == np.hstack([in_faces(ours.scales, 8), in_faces(ours.codes, 8)]).tobytes()
    np.testing.assert_array_equal(np.float32(theirs.to_list()), ours.unpack())
