import numpy as np
import pytest
from commands import in_process
from wormhole_harness import HAS_LIBTTSIM, TARGET

from corelane.commands import selftest, selftest_kernels
from corelane.commands.selftest_kernels import CASES, Case
from corelane.runtime.driver.session import Settings, session


def rows(text):
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("|")]
    return {name: rest for name, *rest in cells[2:]}


@pytest.mark.parametrize("name", CASES)
def test_each_kernel_passes(name, target):
    with session(defaults=Settings(target)):
        result = selftest.judged(name, (2, 3))
    assert result.outcome == "ok", result.detail


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_each_kernel_passes_on_a_tensix_simulator(name):
    settings = Settings(TARGET)
    with session(defaults=settings):
        result = selftest.judged(name, settings.mesh_for(None).grid if HAS_LIBTTSIM else (2, 2))
    assert result.outcome == "ok", result.detail


def test_the_report(capsys):
    assert in_process("selftest", "Copy") == 0
    text = capsys.readouterr().out
    assert "- corelane 0." in text and "llvmlite" in text and "- target: host" in text and "bits" in text
    assert [row[:3] for row in rows(text).values()] == [["ok", "0", "0"]] * 2
    assert text.endswith("2 of 2 kernels passed\n")


@pytest.mark.parametrize(("found", "detail"), [([1, 2.5], "At (1,) is 2.5, not 2"), ([np.nan, 2], "At (0,) is nan")])
def test_a_wrong_or_unwritten_element_fails(found, detail, monkeypatch):
    monkeypatch.setitem(selftest_kernels.CASES, "faulty", Case(lambda machine: (found, [1, 2]), 1e-3))
    result = selftest.judged("faulty", (1, 1))
    assert result.outcome == "WRONG" and "1 of 2 elements" in result.detail and detail in result.detail


@pytest.mark.slow
def test_it_goes_on_when_the_device_fails(capsys, monkeypatch, tmp_path):
    monkeypatch.delenv("CORELANE_WORMHOLE", raising=False)
    monkeypatch.setenv("TT_METAL_SIMULATOR", str(tmp_path / "missing.so"))
    assert in_process("selftest", "--target", "wormhole", "copy") == 1
    text = capsys.readouterr().out
    assert [row[0] for row in rows(text).values()] == ["FAILED"] * 2
    assert "a simulator, not a card" in text and text.count("there is no file") == 1


def test_it_goes_on_after_a_hang(capsys):
    assert in_process("selftest", "--timeout", "0.01", "copy") == 1
    assert [row[0] for row in rows(capsys.readouterr().out).values()] == ["HUNG"] * 2


def test_bad_arguments(capsys):
    assert in_process("selftest", "nothing") == 1 and "The kernels are: copy a tile" in capsys.readouterr().err
    assert in_process("selftest", "--mesh", "n999") == 1
    with pytest.raises(SystemExit, match="2"):
        in_process("selftest", "--timeout", "nan")
