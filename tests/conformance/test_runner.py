"""The runner's verdicts, on a project of our own."""

import subprocess
import sys
from pathlib import Path

import pytest

PROGRAM = """
import torch, ttl, ttnn

@ttl.operation(grid=(1, 1))
def move(a, out):
    ring = ttl.make_dataflow_buffer_like(a, (1, 1))
    ttl.copy(a[0, 0], ring.reserve())
    ttl.copy(ring.wait(), out[0, 0])

a, out = ttnn.rand((64, 32)), ttnn.empty((64, 32))
move(a, out)
a, out = ttnn.to_torch(a), ttnn.to_torch(out)
"""
ENDINGS = {
    "ok": "assert torch.equal(out[:32], a[:32]) and out[32:].isnan().all()",
    "refused": "ttnn.generic_op",
    "unchecked": "print(out)",
    "wrong": "print('PASS' if torch.equal(out, a) else 'FAIL')",
}


@pytest.mark.slow
def test_only_a_file_that_compares_its_values_passes(tmp_path):
    for verdict, ending in ENDINGS.items():
        (tmp_path / f"{verdict}.py").write_text(PROGRAM + ending)
    command = [sys.executable, str(Path(__file__).with_name("run.py")), str(tmp_path), "--audit"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    *lines, summary = result.stdout.splitlines()
    assert [(line.split()[0], line.split()[3]) for line in lines] == [(word, f"{word}.py") for word in ENDINGS], result
    assert summary.startswith("programs: 1 of 4 files pass") and result.returncode == 1
