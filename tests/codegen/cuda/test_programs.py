"""The examples, and other people's programs, unchanged."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from fuzz import operations
from gpu import PATHS, PRESENT, also_built, assemble, cases, cuda_by_default

EXAMPLES = Path(__file__).parents[3] / "examples"
# They need a model, processes, Tenstorrent's library, or another mesh.
ELSEWHERE = ("decoder.py", "generate.py", "tensor_parallel.py", "ttnn_model.py", "view_matmul.py")


@pytest.mark.parametrize("path", cases(["native"], "sm_80"))
@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.py") if path.name not in ELSEWHERE))
@pytest.mark.slow
def test_examples(name, path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name])
    monkeypatch.syspath_prepend(EXAMPLES)
    with cuda_by_default(path), also_built() as launched:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert "Passed" in capsys.readouterr().out and launched


@pytest.mark.parametrize("path", cases(["native"], "sm_80"))
@pytest.mark.parametrize("name", ["linear", "softmax", "layer_norm", "gelu", "attention"])
def test_operations_with_their_gpu_tiles(name, path):
    suitable = (
        case
        for case in map(operations.random_case, range(2000))
        if f"ops.{name}" in case.source and all(x.dtype == "bfloat16" and x.shape[-1] >= 64 for x in case.arguments)
    )
    with cuda_by_default(path), also_built() as launched:
        next(suitable).check("cuda")
    assert launched


# The first runs the kernels of the other TileLang programs. The second is among the tests for every target, too.
@pytest.mark.parametrize("name", cases(["check_values.py"], "custom_dm_matmul.py"))
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.slow
def test_shared_programs(shared, name, path, tmp_path, monkeypatch):
    monkeypatch.setenv("CORELANE_GPU", path)
    command = ["run"] if PRESENT else ["build", "-o", tmp_path]
    script = [sys.executable, "-m", "corelane", *command, "--target", "cuda", shared / "programs" / name]
    result = subprocess.run(script, capture_output=True, text=True, timeout=200)
    assert "Passed" in result.stdout and result.returncode == 0, result.stderr
    assert PRESENT or [assemble(file.read_bytes()) for file in tmp_path.rglob("*.ptx")]
