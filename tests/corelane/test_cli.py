import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def corelane(*arguments):
    return subprocess.run([sys.executable, "-m", "corelane", *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.parametrize("name", ["elementwise", "matmul", "matmul_semaphores", "softmax", "stencil"])
def test_examples_check_themselves(name, target):
    run = corelane("run", "--target", target, EXAMPLES / f"{name}.py")
    assert (run.returncode, run.stderr) == (0, "") and run.stdout.startswith("Passed")


def test_a_script_runs_as_under_python(tmp_path):
    (tmp_path / "sibling.py").write_text("WORD = 'hello'")
    (tmp_path / "main.py").write_text("import sys, sibling\nprint(__name__, sibling.WORD, sys.argv[1:])\nsys.exit(3)")
    run = corelane("run", tmp_path / "main.py", "--target", "x")
    assert (run.returncode, run.stdout) == (3, "__main__ hello ['--target', 'x']\n")


def test_an_error_shows_the_users_line_and_none_of_ours(tmp_path):
    script = tmp_path / "bad.py"
    script.write_text(
        "import corelane as cl\n@cl.kernel\ndef k():\n    @cl.compute\n    def f():\n        import os\nk()"
    )
    run = corelane("run", script)
    assert run.returncode == 1 and run.stderr.startswith(f"CompileError: {script}:6: `import` cannot be compiled")
    script.write_text("assert 1 == 2")
    run = corelane("run", script)
    assert run.returncode == 1 and run.stderr.count("File ") == 1 and "AssertionError" in run.stderr


def test_bad_usage_exits_with_two():
    assert corelane("run", "nowhere.py").returncode == corelane().returncode == 2


def test_build_writes_every_stage(tmp_path):
    run = corelane("build", "-o", tmp_path, EXAMPLES / "matmul.py")
    assert run.returncode == 0 and "Passed" in run.stdout
    assert "shared load a[" in (tmp_path / "matmul.ir").read_text()
    assert "llvm.fmuladd" in (tmp_path / "matmul.ll").read_text()
    assert "launch0.step" in (tmp_path / "matmul.s").read_text()
    assert "`left` holds references" in (tmp_path / "matmul.report.txt").read_text()
