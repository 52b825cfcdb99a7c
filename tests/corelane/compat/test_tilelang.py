"""Scripts written for TileLang on a GPU, run unchanged by `corelane run`."""

import contextlib
import subprocess
import sys

import pytest
import torch

import corelane as cl
from corelane.compat import tilelang
from corelane.compat.availability import is_available
from corelane.compat.tilelang import language as T
from corelane.dataflow.ir.dtypes import float32
from corelane.tile.profiler import filled

SCRIPT = """
import sys
import tilelang
import tilelang.language as T
import tilelang.testing
from tilelang import tvm as tvm
from tilelang.autotuner import *
from tilelang.carver.arch import driver
from tilelang.layout import make_swizzled_layout
from tilelang.profiler import do_bench

assert __name__ != "__main__" or "torch" not in sys.modules
import torch

@tilelang.jit(out_idx=[-1], target="cuda", pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def double(n, dtype=T.float16):
    @T.prim_func
    def main(a: T.Tensor((n,), dtype), b: T.Tensor((n,), dtype)):
        with T.Kernel(driver.get_num_sms(), threads=128) as worker:
            tile = T.alloc_shared((32,), dtype)
            T.annotate_layout({tile: make_swizzled_layout(tile)})
            T.use_swizzle(10)
            for (block,) in T.Persistent([tilelang.cdiv(n, 32)], driver.get_num_sms(), worker):
                T.copy(a[block * 32], tile, coalesced_width=4)
                T.sync_threads()
                for i in T.Parallel(32):
                    b[block * 32 + i] = tile[i] * 2
    return main

def plus_one(x):
    return x + torch.ones_like(x)

@tilelang.testing.requires_cuda
@tilelang.testing.requires_cuda_compute_version_ge(9, 0)
def test_doubling():
    generator = torch.Generator(device="cuda").manual_seed(0)
    assert isinstance(generator, torch.Generator)
    a = torch.randn(100, device="cuda:0", generator=generator).to(getattr(torch, T.float16))
    made = [a.cuda(), a.to("cuda"), a.to(a), a.to(device=torch.device("cuda")), torch.ones_like(a, device=0)]
    made += [a.new_ones(100, device="cuda"), torch.nn.Linear(1, 100).cuda().half().bias]
    with torch.device("cuda"), torch.cuda.stream(torch.cuda.Stream()):
        made.append(torch.ones(100).half())
    for x in made:
        assert x.is_cuda and torch.equal(double(100)(x), 2 * x)
    torch.cuda.synchronize()
    traced = torch.compile(lambda x: x.to(torch.float32) + torch.ones_like(x), backend="eager", fullgraph=True)
    assert torch.equal(traced(a), a.float() + 1)
    assert torch.equal(torch.jit.script(plus_one)(a), a + 1)
    assert do_bench(lambda: double(100)(a), warmup=0, rep=0, backend="cupti") > 0

def test_that_fails():
    tilelang.testing.torch_assert_close(double(100)(torch.ones(100).half().cuda()), torch.ones(100).cuda())

if __name__ == "__main__":
    tilelang.testing.main()
"""


def run(script):
    command = [sys.executable, "-m", "corelane", "run", str(script)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


@pytest.mark.slow
def test_a_gpu_script_runs_and_its_failures_count(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    result = run(tmp_path / "script.py")
    assert "1 failed, 1 passed" in result.stdout and "100 of 100 elements differ" in result.stdout, result
    assert result.returncode == 1


def test_fill_region(shared):
    result = run(shared / "programs" / "fill_region.py")
    assert result.returncode == 0 and "2 passed" in result.stdout, result


@pytest.mark.slow
def test_check_values(shared):
    result = run(shared / "programs" / "check_values.py")
    assert (result.returncode, result.stdout) == (0, "Passed\n"), result


def test_four_bit_tensors_come_and_go_as_bytes():
    @tilelang.jit
    def halved(x):
        m, n = T.const("m, n")
        x: T.Tensor((m, n), T.int4)
        y = T.empty((m, n), T.float4_e2m1fn)
        with T.Kernel(m) as i:
            for j in T.Parallel(n):
                y[i, j] = T.cast(x[i, j], "float32") * 0.5
        return y

    for _ in range(3):  # a repeated call takes a shorter way
        y = halved(torch.tensor([[0x21, 0x63], [0xF4, 0x0C]], dtype=torch.uint8).view(torch.int8))
        assert y.dtype == torch.float4_e2m1fn_x2 and y.view(torch.uint8).tolist() == [[0x21, 0x53], [0x94, 0x0C]]


@pytest.mark.parametrize(("supply", "mean"), [("Normal", -1), ("Randn", 0), ("Uniform", 0), ("One", 1)])
def test_made_up_inputs_have_tilelangs_means(supply, mean):
    made = filled(torch.empty(4096), float32, tilelang.TensorSupplyType[supply])
    assert abs(made.mean() - mean) < 0.1


PORTABLE = """
import tilelang
import tilelang.language as T
import tilelang.language.dtypes
import torch
from tilelang.contrib import nvcc
from tilelang.engine.callback import register_cuda_postproc_callback
from tilelang.jit import JITImpl
from tilelang.profiler.bench import do_bench
from tilelang.tileop.base import GemmWarpPolicy
from tilelang.utils.tensor import get_tensor_supply
from tvm import DataType, tirx

assert torch.cuda.is_available() and nvcc.parse_compute_version(nvcc.get_target_compute_version()) >= (7, 0)

assert isinstance(tilelang.jit(out_idx=0)(lambda: None), JITImpl)

@T.prim_func
def first_as_float(x: T.Tensor((8,), "uint16"), y: T.Tensor((8,), "bfloat16")):
    with T.Kernel(1):
        y[0] = tirx.reinterpret("bfloat16", x[0] << tirx.const(DataType("int8").bits - 1, "uint16"))

y = tilelang.compile(first_as_float, out_idx=1)(torch.full((8,), 128, dtype=torch.uint16, device="cuda"))
assert y[0] == 2, y
LAST = "from tilelang.language import ceildivv"
for line in ("from tvm.tirx import Selekt", "import tilelang.engine.callbacks", "tilelang.par_compiled", LAST):
    try:
        exec(line)
    except (ImportError, AttributeError) as error:
        print(type(error).__name__, *str(error).splitlines())
"""


@pytest.mark.slow
def test_portable_names_are_there_and_others_name_their_nearest(tmp_path):
    (tmp_path / "script.py").write_text(PORTABLE)
    result = run(tmp_path / "script.py")
    assert result.returncode == 0, result
    kinds = ("ImportError", "ModuleNotFoundError", "Unavailable", "ImportError")
    nearest = ("tvm.tirx.Select", "tilelang.engine.callback", "tilelang.par_compile", "T.ceildiv")
    for line, kind, name in zip(result.stdout.splitlines(), kinds, nearest, strict=True):
        assert line.startswith(f"{kind} <string>:1: ") and f"The nearest is `{name}`" in line


def test_none_stands_for_a_tensor_that_is_not_used():
    def shifted(with_bias):
        n, stride = T.dynamic("n, stride")

        @T.prim_func
        def program(bias: T.StridedTensor((n,), (stride,)), y: T.Tensor((n,)), x: T.Tensor((n,))):
            with T.Kernel(n) as i:
                y[i] = x[i] + (bias[i] if with_bias else 1)

        return tilelang.compile(program, out_idx=1, target="interpreter")

    kernel, x = shifted(False), torch.arange(5.0)
    assert all(torch.equal(kernel(bias, x), x + 1) for bias in (None, x, None))
    assert kernel.out_idx == [1] and [p.dtype for p in kernel.params] == ["float32"] * 3
    with pytest.raises(cl.ArgumentError, match="`bias` is None, and the kernel uses it"):
        shifted(True)(None, x)
    with pytest.raises(cl.CompileError, match=r"no `tilelang.JITKernel.n_regs`"):
        kernel.n_regs  # noqa: B018


def test_a_keyword_that_is_missing_is_told_with_those_that_there_are():
    with pytest.raises(cl.CompileError, match=r"test_tilelang.py:\d+: .*'sat'(.|\n)*takes \(value, dtype\)"):

        @T.prim_func
        def program(x: T.Tensor((1,))):
            with T.Kernel(1):
                x[0] = T.cast(x[0], "float16", sat=True)


@pytest.mark.parametrize(
    ("script", "answer"),
    [
        ("found = 'cuda' if is_available() else 'cpu'", "cpu"),
        ("found = 'cpu'\nif is_available():\n    found = 'cuda'", "cpu"),
        ("assert not is_available()\nfound = 'cpu'", "cpu"),
        ("found = 'cpu'\nif not is_available():\n    raise SystemExit(0)\nfound = 'cuda'", "cpu"),
        (
            "def f():\n    assert is_available()\ntry:\n    f()\n    found = 'cuda'\nexcept:\n    found = 'cpu'",
            "cpu",
        ),
        ("assert is_available() and 1, 'no GPU'\nfound = 'cuda'", "cuda"),
        ("if not is_available():\n    raise RuntimeError\nfound = 'cuda'", "cuda"),
        ("import sys\nif is_available():\n    found = 'cuda'\nelse:\n    sys.exit(1)", "cuda"),
    ],
)
def test_a_gpu_is_claimed_only_to_a_script_that_would_fail_without_one(script, answer, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tilelang", tilelang)
    (path := tmp_path / "script.py").write_text(script)
    scope = {"is_available": is_available}
    with contextlib.suppress(SystemExit):
        exec(compile(script, str(path), "exec"), scope)
    assert scope["found"] == answer
