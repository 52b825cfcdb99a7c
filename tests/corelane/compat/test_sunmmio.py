"""What Sunmmio's scripts ask for: dynamic sizes, MX operands, and its simulator's and its device's arguments."""

import subprocess
import sys

import numpy as np
import pytest

import corelane as cl
from corelane.compat import sunsim, tilelang
from corelane.compat.tilelang import language as T
from corelane.runtime.driver.session import PROCESS

RNG = np.random.default_rng(0)
BLOCKED = T.placement.full_shard(0, 1)
SMALL = "llvm -mcpu=sunmmio-a4e -mattr=device_mesh_nrow_2,device_mesh_ncol_3"


def centring(**settings):
    Matrix = T.MeshTensor(T.dynamic("m, n"), BLOCKED)

    @T.prim_func
    def centre(x: Matrix, y: Matrix):
        with T.Kernel():
            total = T.alloc_shared(1, "float32")
            for i in T.serial(x.local_shape[0]):
                T.clear(total)
                for j in T.serial(x.local_shape[1]):
                    total[0] += x[i, j]
                T.comm.all_reduce(total, total, "sum", "h")
                for j in T.Tiles(x.local_shape[1]):
                    y[i, j] = x[i, j] - total[0] / x.global_shape[1]

    return tilelang.compile(centre, target=SMALL, **settings)


def test_one_compilation_serves_every_size_of_a_mesh_tensor(monkeypatch):
    seen, kernel = set(), centring(out_idx=1)
    monkeypatch.setattr(PROCESS, "observers", [lambda launch: seen.add(launch.compiled)])
    for shape in ((4, 6), (5, 7), (1, 1), (3, 400), (4, 6)):
        x = RNG.standard_normal(shape, np.float32)
        for given in (x, cl.Shards(x, BLOCKED, (2, 3))):
            assert np.allclose(kernel(given), x - x.mean(1, keepdims=True), atol=1e-5)
    assert len(seen) == 1
    with pytest.raises(cl.ArgumentError, match="must be"):
        kernel(cl.Shards(x, T.placement.row_shard(0), (2, 3)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "placement", [T.placement.full_shard(0, 0), T.placement.mesh_as_line(0), T.placement.col_shard(0)]
)
def test_dynamic_extents_are_those_of_static_shards(placement):
    @T.prim_func
    def count(x: T.MeshTensor((T.dynamic("n"),), placement), y: T.MeshTensor((6,), T.placement.mesh_as_line(0))):
        with T.Kernel():
            y[0] = x.get_local_extent()[0]

    kernel = tilelang.compile(count, out_idx=1, target=SMALL)
    for n in (1, 5, 6, 7, 8, 13):
        x = np.ones(n, np.float32)
        shards = cl.Shards(x, placement, (2, 3))
        assert kernel(x).tolist() == [shards[divmod(core, 3)].sum() for core in range(6)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [T.mxfp8, T.mxfp4])
def test_mx_operands_are_gathered_and_multiplied(kind):
    shape = T.dynamic("n"), 96

    @T.prim_func
    def product(
        a: T.MeshTensor((8, 96), BLOCKED, T.mxfp8),
        b: T.MeshTensor(shape, T.placement.col_shard(0), kind, layout=tilelang.layout.make_mxzz_layout(shape)),
        c: T.MeshTensor((8, T.dynamic("n")), BLOCKED),
    ):
        with T.Kernel():
            left, top = T.alloc_shared((4, 32 * T.ncols()), T.mxfp8), T.alloc_shared((4, 96), kind)
            acc = T.alloc_shared((4, 4), "float32")
            T.comm.all_gather(a[:, :], left, "h", axis=-1)
            for j in T.serial(T.ceildiv(b.local_shape[0], 4)):
                T.copy(b[4 * j, 0], top)
                T.gemm(left, top, acc, transpose_B=True, clear_accum=True)
                T.copy(acc, c[0, 4 * j])

    a, b = cl.Packed(RNG.standard_normal((8, 96)), cl.mxfp8), cl.Packed(RNG.standard_normal((20, 96)), kind)
    assert np.allclose(tilelang.compile(product, 2, target=SMALL)(a, b), a.unpack() @ b.unpack().T, atol=1e-4)


def test_the_simulators_arguments_are_taken_and_checked():
    kernel, x = centring(execution_backend="sunmmio_sunsim"), RNG.standard_normal((4, 6), np.float32)
    blocked, layout = [sunsim.S(0), sunsim.S(-1)], sunsim.Layout.zz(block_dims=(0, 1))
    y = sunsim.Output(x.shape, np.float32, placement=blocked, layout=layout)
    assert kernel(sunsim.Input(x, placement=blocked), y, mesh=(2, 3), timeout=1.0).exit_code == 0
    assert np.allclose(y.data, x - x.mean(1, keepdims=True), atol=1e-5)
    with pytest.raises(cl.ArgumentError, match=r"`x` must be placed as full_shard\(0, 1\)"):
        kernel(sunsim.Input(x, placement=[sunsim.S(0), sunsim.R()]), y)
    with pytest.raises(cl.ArgumentError, match=r"for a mesh of \(2, 3\), not \(4, 4\)"):
        kernel(sunsim.Input(x), y, mesh=(4, 4))


DEVICE = """
import tilelang
import tilelang.language as T
import torch
from tilelang import tvm
from tilelang.engine.phase import LowerAndLegalize
from tilelang.utils.target import determine_target
from torch_sunmmio import sunmmio as sm

Row = T.MeshTensor((16,), T.placement.mesh_as_line(0))

@T.prim_func
def numbered(x: Row, y: Row):
    with T.Kernel() as core:
        y[0] = x[0] + core

with sm.spec(layout=sm.layout.zz(0, 1), placement=sm.placement.mesh_as_line(0)):
    x, y = torch.ones(16).to("sunmmio"), sm.empty(16, dtype=torch.float32)
tilelang.compile(numbered, target="sunmmio", execution_backend="sunmmio")(x, y)
assert y.cpu().tolist() == list(range(1, 17))
with tvm.target.Target(target := determine_target("Sunmmio", return_object=True)), tvm.transform.PassContext(config={}):
    assert "numbered" in str(LowerAndLegalize(tvm.IRModule({"main": numbered}), target))
"""


@pytest.mark.slow
def test_a_script_for_the_device_runs(tmp_path):
    (tmp_path / "script.py").write_text(DEVICE)
    command = [sys.executable, "-m", "corelane", "run", str(tmp_path / "script.py")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert result.returncode == 0, result
