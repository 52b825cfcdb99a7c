import re
import subprocess
import sys
from pathlib import Path

import pytest
from commands import in_process

EXAMPLES = Path(__file__).parents[3] / "examples"


def corelane(*arguments):
    return subprocess.run([sys.executable, "-m", "corelane", *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.parametrize("name", ["elementwise", "matmul", "matmul_semaphores", "resident_layer", "softmax", "stencil"])
def test_examples_check_themselves(name, target, capsys, recwarn):
    assert in_process("run", "--target", target, EXAMPLES / f"{name}.py") == 0
    out, err = capsys.readouterr()
    assert out.startswith("Passed") and not err and not recwarn


def test_a_script_runs_as_under_python(tmp_path):
    (tmp_path / "sibling.py").write_text("WORD = 'hello'")
    (tmp_path / "main.py").write_text("import sys, sibling\nprint(__name__, sibling.WORD, sys.argv[1:])\nsys.exit(3)")
    run = corelane("run", tmp_path / "main.py", "--target", "x")
    assert (run.returncode, run.stdout) == (3, "__main__ hello ['--target', 'x']\n")
    assert run.stderr.startswith("note: --target goes to the script")


def test_a_script_may_change_folder_before_it_calls_a_kernel(tmp_path, monkeypatch, capsys):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/main.py").write_text(f"import os\nos.chdir('folder')\n{(EXAMPLES / 'softmax.py').read_text()}")
    monkeypatch.chdir(tmp_path)
    assert in_process("run", "--target", "interpreter", "folder/main.py") == 0
    assert capsys.readouterr().out == "Passed\n"


KERNEL = "import corelane as cl\n@cl.kernel\ndef k():\n    @cl.compute{}\n    def f():\n        {}\nk()"


@pytest.mark.parametrize(
    ("source", "words", "frames"),
    [
        (KERNEL.format("", "import os"), "CompileError: {}:6: `import` cannot be compiled", 0),
        (KERNEL.format("()", "pass"), "CompileError: {}:4: @compute goes on a function, without parentheses", 0),
        (KERNEL.format("r", "pass"), "AttributeError: module 'corelane' has no attribute 'computer'", 2),
        ("assert 1 == 2", "AssertionError", 1),
        ("def f(:", "SyntaxError", 1),
        ("raise ModuleNotFoundError('no torch', name='torch')", "pip install torch", 1),
    ],
)
def test_an_error_shows_the_users_lines_and_none_of_ours(source, words, frames, tmp_path, capsys):
    script = tmp_path / "bad.py"
    script.write_text(source)
    assert in_process("run", script) == 1
    said = capsys.readouterr().err
    assert words.format(script) in said and said.count("File ") == said.count(f'File "{script}"') == frames


@pytest.mark.parametrize("arguments", [[], ["run", "nowhere.py"], ["gemm", "--dev", "a100"]])
def test_bad_usage_exits_with_two(arguments):
    with pytest.raises(SystemExit, match="2"):
        in_process(*arguments)


def test_build_writes_every_stage(tmp_path):
    run = corelane("build", "-o", tmp_path, EXAMPLES / "matmul.py")
    assert run.returncode == 0 and "Passed" in run.stdout
    assert "shared load a[" in (tmp_path / "matmul.ir").read_text()
    assert "llvm.fmuladd" in (tmp_path / "matmul.ll").read_text()
    assert "launch0.step" in (tmp_path / "matmul.s").read_text()
    assert "`left` holds references" in (tmp_path / "matmul.report.txt").read_text()


SHARED_PASSES = ["traced", "remove_dead_code", "fuse_maps", "assign_scopes", "guard_bounds", "simplify_indices"]
PIPELINED = """import ml_dtypes, numpy as np
from examples.tile_gemm import gemm
import corelane.tile as T
gemm(np.ones((128, 512), ml_dtypes.bfloat16), np.ones((512, 64), ml_dtypes.bfloat16), 64, 64, 64, dtype=T.bfloat16)"""


@pytest.mark.parametrize(
    ("name", "own", "statement"),
    [
        ("host", [], "+= "),
        ("cuda", ["fold_masks", "pipeline_loops"], "Drain(products=[<"),
        ("wormhole", ["expand_bitcasts", "expand_shared_loads", "plan_steps"], "Multiply(a="),
    ],
)
def test_build_writes_the_ir_after_each_pass(name, own, statement, tmp_path):
    (script := tmp_path / "main.py").write_text(PIPELINED)
    assert in_process("build", "--target", name, "-o", tmp_path / "plain", script) == 0
    assert in_process("build", "--target", name, "--passes", "-o", tmp_path / "all", script) == 0
    plain, everything = ({path.name for path in (tmp_path / each).iterdir()} for each in ("plain", "all"))
    stages = sorted(everything - plain, key=lambda stage: int(re.findall(r"\d+", stage)[0]))
    passes = [stage.removeprefix(f"gemm.{number}-").removesuffix(".ir") for number, stage in enumerate(stages)]
    assert passes[: len(SHARED_PASSES)] == SHARED_PASSES and all(map(str.isidentifier, passes))
    assert [each for each in passes if each in own] == own
    assert statement in (tmp_path / "all" / stages[-1]).read_text()


def test_the_report_names_an_index_that_is_checked(tmp_path):
    (script := tmp_path / "main.py").write_text(KERNEL.format("", "print(cl.zeros((4,))[cl.core()[0] - cl.core()[0]])"))
    assert in_process("build", "-o", tmp_path, script) == 0
    assert "line 6: an index is not proved in range" in (tmp_path / "k.report.txt").read_text()
