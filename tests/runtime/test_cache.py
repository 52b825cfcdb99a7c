import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import corelane as cl
from corelane.runtime.driver import pipeline
from corelane.runtime.targets.host import HOST

SCALE = 2
SETTINGS = types.SimpleNamespace(offset=0)
TABLE = [0]


def helper():
    return SCALE + SETTINGS.offset + TABLE[0]


def make(extra=0):
    @cl.kernel(grid=(1, 1), check=False)
    def constant(out, factor=1):
        @cl.compute
        def write():
            out[0] = (helper() + extra) / 2 if isinstance(factor, float) else (helper() + extra) * factor

    return constant


def result(kernel, *args):
    out = np.full(1, np.nan)
    kernel(out, *args)
    return out[0]


@pytest.fixture
def builds(monkeypatch, tmp_path):
    monkeypatch.setenv("CORELANE_CACHE_DIR", str(tmp_path / "cache"))
    calls, build = [], HOST.build
    monkeypatch.setattr(HOST, "build", lambda job, listings: calls.append(job) or build(job, listings))
    return calls


def test_the_same_kernel_is_built_once(builds):
    kernel = make()
    assert result(kernel) == result(kernel) == result(make()) == 2
    assert len(builds) == 1


def test_everything_that_shapes_the_code_is_in_the_key(builds, monkeypatch):
    kernel, module = make(), sys.modules[__name__]
    assert [result(kernel), result(kernel, 3), result(kernel, 1.0), result(make(10))] == [2, 6, 1, 12]
    monkeypatch.setattr(module, "SCALE", 5)
    assert result(kernel) == 5
    monkeypatch.setattr(SETTINGS, "offset", 1)
    assert result(kernel) == 6
    monkeypatch.setattr(module, "TABLE", [0])
    assert result(kernel) == 6
    TABLE[0] = 10
    assert result(kernel) == 16
    monkeypatch.setattr(module, "helper", lambda: 100)
    assert result(kernel) == 100
    count = len(builds)
    monkeypatch.setattr(HOST, "fingerprint", lambda: "another processor")
    assert result(make()) == 100 and len(builds) == count + 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data.replace(b"ELF", b"elf").replace(b"step", b"stop"),
    ],
)
def test_a_damaged_entry_is_rebuilt(builds, tmp_path, damage):
    result(make())
    for entry in (tmp_path / "cache").iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    assert result(make()) == result(make()) == 2
    assert len(builds) == 2


def test_a_folder_that_cannot_be_written_only_costs_time(builds, tmp_path):
    (tmp_path / "cache").write_text("a file, which stops even root")
    assert result(make()) == result(make()) == 2
    assert len(builds) == 2


def test_processes_fill_one_cache_at_once(builds, tmp_path):
    example = Path(__file__).parents[2] / "examples" / "elementwise.py"
    children = [subprocess.Popen([sys.executable, example], stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert [child.communicate()[0] for child in children] == ["Passed\n"] * 3
    assert {path.suffix for path in (tmp_path / "cache").iterdir()} == {".zip"}


def test_code_from_the_disk_skips_the_last_passes_until_it_has_a_fault_to_report(builds, monkeypatch):
    @cl.kernel(grid=(1, 1), check=False)
    def poke(out, at: cl.int32):
        @cl.compute
        def write():
            out[at] = cl.full((2,), 7.0)[at]

    out, prepared = np.zeros(2), []
    poke(out, 0)
    monkeypatch.setattr(pipeline, "PREPARE", (lambda *args: prepared.append(args), *pipeline.PREPARE))
    (again := poke.using())(out, 1)
    assert out.tolist() == [7, 7] and len(builds) == 1 and not prepared
    with pytest.raises(cl.BoundsError, match=r"out\[at\] = "):
        again(out, 2)
