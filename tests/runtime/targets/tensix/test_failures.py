"""What the chip cannot do, and what happens when a launch or a device fails."""

import struct
import sys

import numpy as np
import pytest
from blockwise import blockwise, poisoned
from wormhole_harness import CHIP, DEVICE_VARIABLE, EXAMPLES, TARGET, needs_libttsim, normal

import corelane as cl
from corelane.cli import main
from corelane.runtime.driver.session import PROCESS
from corelane.runtime.targets.tensix.connection import connected
from corelane.runtime.targets.tensix.monitor import Progress

X = normal(8)


def works():
    return (blockwise(lambda x: -x, X, target=TARGET) == -X).all()


def test_a_third_program_with_pipes():
    @cl.kernel(grid=(1, 1), target=TARGET, check=False)
    def crowded(out):
        for _ in range(3):
            pipe = cl.Pipe()

            @cl.datamovement
            def move():
                pipe.send(cl.empty((8,)), (0, 0)).wait()  # noqa: B023

    with pytest.raises(cl.CompileError, match=r"test_failures.py:\d+: two programs of a \w+ core can use pipes"):
        crowded(poisoned(3, np.float32))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: cl.full((400, 2, 9), x[0]).stored().sum(0)[0, :8], "padded to 32 x 32 tiles"),
    ],
)
def test_what_the_chip_lacks_is_refused_at_its_line(function, message):
    with pytest.raises((cl.CompileError, cl.CapacityError), match=rf"(?s)\.py:\d+: .*{message}"):
        blockwise(function, X, target=TARGET)


@pytest.mark.parametrize(("initial", "amount", "error"), [(2**31, 1, cl.CompileError), (0, 2**32, cl.DeviceError)])
def test_a_value_that_a_semaphore_cannot_hold(initial, amount, error):
    @cl.kernel(grid=(1, 1), target=TARGET)
    def signal(out):
        counter = cl.Semaphore(initial)

        @cl.datamovement
        def program():
            counter.increment(amount)
            counter.wait_at_least(1)

    with pytest.raises(error, match=rf"test_failures.py:\d+: a semaphore on {CHIP.title} has 32 bits"):
        signal(poisoned(3, np.float32))


def test_bad_settings(monkeypatch):
    with pytest.raises(cl.ArgumentError, match="no fidelity 5"):
        blockwise(lambda x: x, X, target=TARGET, fidelity=5)
    monkeypatch.setenv(DEVICE_VARIABLE, "card")
    with pytest.raises(cl.ArgumentError, match="Use one of wolfpine, libttsim, umd"):
        works()


def test_a_hang_names_the_line_of_each_processor():
    @cl.kernel(grid=(1, 1), target=TARGET, check=False)
    def stuck(x):
        never, blocks = cl.Semaphore(), cl.CircularBuffer((8,), x.dtype)

        @cl.datamovement
        def read():
            never.wait(1)

        @cl.compute
        def consume():
            blocks.wait().pop()

    with pytest.raises(cl.DeadlockError) as caught:
        stuck(X)
    text = str(caught.value)
    assert "`read` (brisc) on core (0, 0) waits for semaphore `never`\n    never.wait(1)" in text
    for processor in ("unpack", "math", "pack"):
        assert f"`consume` ({processor}) on core (0, 0) waits for a block in `blocks`\n    blocks.wait()" in text
    assert works()


def test_failed_checks():
    def checked(x, n):
        assert n != 3, "not three"
        return x + x[n]

    with pytest.raises(cl.BoundsError, match=r"(?s)test_failures.py:\d+: index \[9\] is outside.*core \(0, 0\)"):
        blockwise(checked, X, n=9, target=TARGET, check=False)
    with pytest.raises(cl.DeviceError, match=r"test_failures.py:\d+: .*not three"):
        blockwise(checked, X, n=3, target=TARGET, check=False)


def test_print(capsys):
    def talk(x, n):
        print("n is", -n, n > 1, x[1, 2], x[:2, 1:3])
        return x

    outputs = []
    for target in (TARGET, "interpreter"):
        blockwise(talk, normal(3, 4), n=2, target=target)
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1] and outputs[0].startswith("n is -2 True")


@pytest.mark.parametrize(("library", "message"), [("missing.so", "there is no file"), (__file__, "that loads")])
def test_a_bad_simulator_library(library, message, monkeypatch):
    monkeypatch.delenv(DEVICE_VARIABLE, raising=False)
    monkeypatch.setenv("TT_METAL_SIMULATOR", library)
    with pytest.raises(cl.DeviceError, match=message):
        works()


@needs_libttsim
def test_libttsim_ending_its_process_does_not_end_ours(monkeypatch):
    monkeypatch.setenv(DEVICE_VARIABLE, "libttsim")
    with (
        pytest.raises(cl.DeviceError, match=r"(?s)libttsim stopped with status 1.*ERROR"),
        connected(CHIP, (1, 1)) as device,
    ):
        device([("read", (40, 40), 0, 4)])
    assert works()


def test_a_long_simulation_shows_progress(monkeypatch, capsys):
    monkeypatch.setattr(Progress, "AFTER_SECONDS", (0, 0))
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert works()
    shown = capsys.readouterr().err
    assert "of 1 cores done" in shown and shown.endswith("\r\033[K")


def test_build_writes_an_executable_for_each_processor(tmp_path, monkeypatch):
    monkeypatch.setattr(PROCESS, "defaults", PROCESS.defaults)  # the command changes them
    assert main(["build", "--target", TARGET, "-o", str(tmp_path), str(EXAMPLES / "matmul.py")]) == 0
    for hart in CHIP.harts:
        file = (tmp_path / f"matmul.{hart.name}.elf").read_bytes()
        assert file[:4] == b"\x7fELF" and struct.unpack_from("<HHII", file, 16) == (2, 243, 1, hart.start)
    report = (tmp_path / "matmul.report.txt").read_text()
    assert "`acc` stays in Dst" in report and "brisc runs `read`" in report and "ncrisc runs `read.1`" in report
