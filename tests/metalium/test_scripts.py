"""Whole scripts on the real ttnn, each in a process of its own. They need torch, and Tenstorrent's simulator."""

import importlib.metadata
import subprocess
import sys

import pytest
from wormhole_harness import EXAMPLES, needs_libttsim

try:
    importlib.metadata.version("ttnn"), importlib.metadata.version("torch")
except importlib.metadata.PackageNotFoundError:
    pytest.skip("needs the real ttnn, and torch", allow_module_level=True)

pytestmark = needs_libttsim

TT_LANG = """
import torch, ttl, ttnn

@ttl.operation(grid=(2, 1))
def swap_and_halve(a, out):
    mine, theirs, done = (ttl.make_dataflow_buffer_like(a, shape=(1, 1)) for _ in range(3))
    net = ttl.PipeNet([ttl.Pipe((x, 0), (1 - x, 0)) for x in range(2)])

    @ttl.datamovement()
    def read():
        ttl.copy(a[0, ttl.node(dims=1)], mine.reserve())
        net.if_src(lambda pipe: ttl.copy(mine.wait(), pipe))

    @ttl.compute()
    def halve():
        done.reserve().store(0.5 * theirs.wait())

    @ttl.datamovement()
    def write():
        net.if_dst(lambda pipe: ttl.copy(pipe, theirs.reserve()))
        ttl.copy(done.wait(), out[0, ttl.node(dims=1)])

assert "corelane" not in ttnn.__name__
device, values = ttnn.open_device(device_id=0), torch.randn(20, 64).bfloat16()
a, out = (ttnn.to_device(ttnn.from_torch(x, layout=ttnn.TILE_LAYOUT), device) for x in (values, 0 * values))
swap_and_halve(a, out)
assert torch.equal(ttnn.to_torch(out), 0.5 * values.roll(32, 1))
ttnn.close_device(device)
print("Passed")
"""


TRACED = """
import runpy, sys, torch, ttnn

matmul = runpy.run_path(sys.argv[1])["matmul"].using(grid=(2, 2))
device, values = ttnn.open_device(device_id=0, trace_region_size=1 << 20), torch.randint(-1, 2, (64, 64)).bfloat16()
x, y, z = (ttnn.to_device(ttnn.from_torch(n * values, layout=ttnn.TILE_LAYOUT), device) for n in (1, 0, 0))
matmul(x, x, y, 32, 32, 32)
trace = ttnn.begin_trace_capture(device, cq_id=0)
matmul(y, x, z, 32, 32, 32)
ttnn.end_trace_capture(device, trace, cq_id=0)
assert not ttnn.to_torch(z).any()
ttnn.execute_trace(device, trace, cq_id=0, blocking=True)
want = values.float() @ values.float() @ values.float()
assert torch.dist(ttnn.to_torch(z).float(), want) < 1e-2 * want.norm()
ttnn.close_device(device)
print("Passed")
"""


def passes(*arguments):
    run = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=900)
    assert run.returncode == 0 and "Passed" in run.stdout, run.stdout + run.stderr


@pytest.mark.parametrize("flags", ["", "--sharded", "--weights bfloat8_b"])
def test_the_example_model(simulator, flags):
    passes(EXAMPLES / "ttnn_model.py", *flags.split())


def test_a_tt_lang_script_on_the_real_ttnn(simulator, tmp_path):
    (script := tmp_path / "script.py").write_text(TT_LANG)
    passes("-m", "corelane", "run", "--real-ttnn", script)


def test_fast_dispatch_and_a_trace(simulator, monkeypatch, tmp_path):
    monkeypatch.delenv("TT_METAL_SLOW_DISPATCH_MODE")
    monkeypatch.setenv("TT_METAL_DISPATCH_TELEMETRY_DISABLE", "1")
    (script := tmp_path / "script.py").write_text(TRACED)
    passes(script, EXAMPLES / "matmul.py")
