import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import corelane as cl
from corelane.dataflow.checker import proof
from corelane.dataflow.errors import Span, located, warn
from corelane.runtime.driver import pipeline, verdicts
from corelane.runtime.driver.session import PROCESS

ROOT = Path(__file__).parents[3]


def shifter(**settings):
    """Core n writes `scale * x[n]` to `out[n * stride]`."""

    @cl.kernel(grid=(1, 4), target="interpreter", **settings)
    def shift(x: cl.Tensor(("n",)), out: cl.Tensor(("m",)), stride: cl.int64, scale: cl.float32):
        @cl.datamovement
        def move():
            out[cl.core()[1] * stride] = x[cl.core()[1]] * scale

    return shift


def scatterer(**settings):
    @cl.kernel(grid=(1, 2), **settings)
    def scatter(places, out):
        @cl.datamovement
        def move():
            print("core", cl.core()[1])
            out[places[cl.core()[1]]] = 1

    return scatter


@pytest.fixture
def checks(monkeypatch, tmp_path):
    """The checks that have really been made."""
    made, check = [], proof.check
    monkeypatch.setenv("CORELANE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(PROCESS, "warned", set())
    monkeypatch.setattr(proof, "check", lambda *args, **options: made.append(args) or check(*args, **options))
    return made


def vectors(n=4):
    return np.arange(1, n + 1, dtype=np.float32), np.zeros(4, np.float32)


def test_a_verdict_goes_with_the_scalars_and_sizes_that_matter(checks):
    shift, (x, out) = shifter(), vectors()
    shift(x, out, 1, 1.0)
    shift(x, out, 1, 2.0)
    shift(vectors(9)[0], out, 1, 3.0)
    assert len(checks) == 1 and out.tolist() == [3, 6, 9, 12]
    shift(x, out[:3], 1, 1.0)
    assert len(checks) == 2
    for _ in range(2):
        with pytest.raises(cl.RaceError):
            shift(x, out, 0, 5.0)
    assert out.tolist() == [1, 2, 3, 12]


def test_a_verdict_is_kept_on_disk_and_a_damaged_one_is_made_again(checks, tmp_path):
    for _ in range(2):
        shifter()(*vectors(), 1, 1.0)
    assert len(checks) == 1
    for entry in tmp_path.glob("*.zip"):
        entry.write_bytes(entry.read_bytes()[:40])
    shifter()(*vectors(), 1, 1.0)
    assert len(checks) == 2


def test_a_verdict_goes_with_the_aliasing():
    shift, memory = shifter(), np.arange(8, dtype=np.float32)
    shift(memory[:4], memory[:4], 1, 1.0)
    shift(memory[::2], memory[1::2], 1, 1.0)
    before = memory.copy()
    for x, out in ((memory[:4], memory[1:5]), (memory[:4], memory[3::-1]), (memory[::2], memory[:4])):
        with pytest.raises(cl.RaceError, match="race on `x` and `out`"):
            shift(x, out, 1, 2.0)
    assert (memory == before).all()


def test_the_check_can_be_switched_off(checks):
    x, out = vectors()
    shifter(check=False)(x, out, 0, 1.0)
    assert not checks and out[0] in x
    with pytest.raises(cl.ArgumentError, match="`check` is True, False or"):
        shifter(check="yes")(x, out, 1, 1.0)


def test_running_out_of_budget_is_said_once(checks, monkeypatch):
    monkeypatch.setattr(pipeline, "LaunchChecker", partial(verdicts.LaunchChecker, policy=verdicts.Policy(budget=3)))
    shift, (x, out) = shifter(), vectors()
    with pytest.warns(cl.KernelWarning, match="more than the budget of 3 events. `corelane check`") as caught:
        shift(x, out, 1, 1.0)
        shift(x, out[:2], 1, 1.0)
    assert len(caught) == 1 and (out == x).all()


def test_a_checked_run_refuses_the_data_that_races(checks, target, capfd):
    scatter, out = scatterer(check="run", target=target), np.zeros(2, np.float32)
    with pytest.raises(cl.RaceError, match=r"writes out\[1\]"):
        scatter(np.array([1, 1]), out)
    assert not out.any()
    with warnings.catch_warnings(action="error"):
        scatter(np.array([1, 0]), out)
    assert out.all() and capfd.readouterr().out.count("core") == 2
    with pytest.warns(cl.KernelWarning, match='depends on data, and .* check="run"'):
        scatterer(target=target)(np.array([1, 0]), out)


def test_check_gives_a_verdict_and_launches_nothing():
    x, out = vectors()
    good, bad = (cl.check(shifter(), x, out, stride, scale=1.0) for stride in (1, 0))
    assert (good.status, bad.status) == ("proved", "faulty") and isinstance(bad.error, cl.RaceError) and not out.any()
    with pytest.raises(cl.ArgumentError, match="launched no kernel"):
        cl.check(len, x)


def command(*arguments):
    line = [sys.executable, "-c", "import sys, corelane.cli; sys.exit(corelane.cli.main())", "check", *arguments]
    return subprocess.run(line, capture_output=True, text=True, timeout=100, cwd=ROOT)


def test_the_command_proves_and_refuses(tmp_path):
    source = ROOT / "examples/matmul_semaphores.py"
    good = command(source)
    assert good.returncode == 0 and "matmul: proved free of deadlocks and races" in good.stdout
    (broken := tmp_path / "broken.py").write_text(
        source.read_text().replace("ready.wait(count,", "ready.wait(count + 1,")
    )
    bad = command(broken)
    assert bad.returncode == 1 and bad.stderr.startswith(f"DeadlockError: {broken}:") and "Traceback" not in bad.stderr
    assert "waits for 3 on" in bad.stderr and "will only ever get 2" in bad.stderr and "Passed" not in bad.stdout


def test_the_command_checks_the_run_of_what_it_cannot_prove(tmp_path):
    lines = ["import numpy as np", "import corelane as cl", "@cl.kernel(grid=(1, 2))", "def scatter(places, out):"]
    lines += ["    @cl.datamovement", "    def move():", "        out[places[cl.core()[1]]] = 1"]
    (script := tmp_path / "scatter.py").write_text("\n".join([*lines, "scatter(np.arange(2), np.zeros(2))"]))
    result = command("--strict", script)
    assert result.returncode == 1 and "scatter: not proved" in result.stdout
    assert "with this launch's data, it has no deadlock or race" in result.stdout


def test_a_warning_names_one_place():
    with pytest.warns(cl.KernelWarning) as caught:
        warn(located("at 3: odd\nmore", Span(__file__, 1)), Span("kernel.py", 7))
        warn("`f` has a loop at a.py:3: odd", Span("kernel.py", 7))
    said = [(each.filename, each.lineno, str(each.message)) for each in caught]
    assert said == [(__file__, 1, "at 3: odd\nmore"), ("kernel.py", 7, "`f` has a loop at a.py:3: odd")]
