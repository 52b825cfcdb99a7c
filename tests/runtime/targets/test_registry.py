"""A target that the package knows nothing of is used like its own."""

import os
import subprocess
import sys

import numpy as np
import pytest
import toy_target
from commands import in_process

import corelane as cl
from corelane import ops
from corelane.inspection.checking import first_launch
from corelane.runtime.driver.session import Settings, session
from corelane.runtime.targets.registry import TARGETS
from corelane.tuning import stopwatch

SCRIPT = """
import numpy as np
from corelane import ops
x = np.arange(6, dtype=np.float32).reshape(2, 3)
print(ops.matmul(x, x.T).tolist())
"""


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(TARGETS, "_targets", dict(TARGETS._targets))


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A folder on the path, with a package whose entry points name some targets."""

    def install(*entries):
        (info := tmp_path / "toy-1.0.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text("\n".join(["[corelane.targets]", *entries]))
        monkeypatch.syspath_prepend(tmp_path)
        return tmp_path

    return install


@cl.kernel(grid=(1, 1))
def count(out, step=1):
    @cl.compute
    def add():
        out[0] = out[0] + step


def test_a_registered_target_runs_a_kernel_with_an_option_of_its_own(capsys):
    with pytest.raises(cl.ArgumentError, match="no setting `repeats`"):
        count.using(repeats=3)
    TARGETS.register(toy_target.TOY)
    count.using(target="toy", repeats=3)(out := np.zeros(1, np.int32))
    cl.synchronize()
    assert out[0] == 3 and capsys.readouterr().out == "toy runs count\ntoy is idle\n"
    with pytest.raises(cl.ArgumentError, match="already a target 'toy'"):
        TARGETS.register(toy_target.ToyTarget())


def test_operations_take_their_tiles_from_the_target(capsys):
    TARGETS.register(toy_target.TOY)
    x = np.random.default_rng(0).random((3, 100), np.float32)
    wanted = ops.softmax(x)
    with session(defaults=Settings("toy")):
        np.testing.assert_allclose(ops.softmax(x), wanted, rtol=1e-5)
        (launch,) = first_launch(ops.softmax, x).compiled.kernel.launches
    assert {ring.shape for ring in launch.rings} == {(8, 64)} and capsys.readouterr().out == "toy runs softmax_kernel\n"


def test_the_tuner_asks_the_model_about_a_target_without_a_clock(monkeypatch):
    TARGETS.register(toy_target.TOY)
    monkeypatch.delattr(stopwatch, "do_bench")
    tuned = cl.autotune(configs={"repeats": [1, 2]}, skip_check=True)(count.using(target="toy"))
    trials = tuned.tune(np.zeros(1, np.int32)).trials
    assert len(trials) == 2 and all(trial.latency == trial.predicted > 0 for trial in trials)


def test_the_commands_find_a_target_by_its_entry_point(installed):
    folder = installed("toy = toy_target:TOY")
    (script := folder / "script.py").write_text(SCRIPT)
    path = os.pathsep.join([str(folder), os.path.dirname(toy_target.__file__), *sys.path])
    command = [sys.executable, "-m", "corelane", "run", "--target", "toy", script]
    said = subprocess.check_output(command, text=True, env={**os.environ, "PYTHONPATH": path})
    assert said == "toy runs product_kernel\n[[5.0, 14.0], [14.0, 50.0]]\ntoy is idle\n"
    assert in_process("build", "--target", "toy", "-o", folder, script) == 0
    assert "product_kernel" in (folder / "product_kernel.toy").read_text()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lost", "the target 'lost' cannot be loaded from no_such_module:TARGET"),
        ("other", "toy_target:TOY is not a Target with the name 'other'"),
        ("tpu", "unknown target 'tpu'(?s:.*)Use one of blackhole, cuda, host, interpreter, lost, other, wormhole"),
    ],
)
def test_a_target_that_cannot_be_had_is_an_error_at_the_call_and_harms_no_other(name, message, installed):
    installed("lost = no_such_module:TARGET", "other = toy_target:TOY", "host = toy_target:TOY")
    out = np.zeros(1, np.int32)
    with pytest.raises(cl.ArgumentError, match=message) as caught:
        count.using(target=name)(out)
    count.using(threads=1)(out)
    assert caught.value.span.file == __file__ and out[0] == 1


def test_asking_about_the_targets_loads_no_back_end():
    code = "import sys, corelane as cl; cl.kernel(threads=1, gpu='sm_80', fidelity=2); cl.synchronize()"
    loaded = subprocess.check_output([sys.executable, "-c", f"{code}; print(*sys.modules)"], text=True).split()
    assert "corelane.runtime.targets.tensix" in loaded and not [name for name in loaded if ".codegen" in name]
