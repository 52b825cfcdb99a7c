"""The examples, and other people's programs, unchanged."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from gpu import PRESENT, assemble

EXAMPLES = Path(__file__).parents[3] / "examples"
SCRIPTS = sorted(path.name for path in EXAMPLES.glob("*.py") if "Passed" in path.read_text())
ELSEWHERE = ("torch.distributed", "wormhole", "transformers")  # examples that are about something other than a target


@pytest.mark.parametrize(
    "name", [n for n in SCRIPTS if not any(word in (EXAMPLES / n).read_text() for word in ELSEWHERE)]
)
def test_examples(gpu, name, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name])
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert "Passed" in capsys.readouterr().out and gpu.compiled


@pytest.mark.parametrize("path", ["native", "sm_80"] if PRESENT else ["native"])
@pytest.mark.parametrize("name", ["custom_dm_matmul.py", "check_values.py"])
def test_shared_programs(shared, name, path, tmp_path, monkeypatch):
    monkeypatch.setenv("CORELANE_GPU", path)
    command = ["run"] if PRESENT else ["build", "-o", tmp_path]
    script = [sys.executable, "-m", "corelane", *command, "--target", "cuda", shared / "programs" / name]
    result = subprocess.run(script, capture_output=True, text=True, timeout=200)
    assert "Passed" in result.stdout and result.returncode == 0, result.stderr
    assert PRESENT or [assemble(file.read_bytes()) for file in tmp_path.rglob("*.ptx")]
