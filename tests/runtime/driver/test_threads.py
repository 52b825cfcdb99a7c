"""What one thread does with the compiler is not felt by another, and a command reaches them all."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import numpy as np
import pytest
import torch
from commands import in_process

import corelane as cl
import corelane.tile as T
from corelane.inspection.checking import first_launch
from corelane.runtime.driver.session import PROCESS, Settings, session

SCRIPT = """
import threading, numpy as np, corelane as cl

@cl.kernel(grid=(1, 1))
def threaded(out):
    @cl.compute
    def write():
        out[0] = 7

def work():
    threaded(out := np.zeros(1, np.int32))
    print("wrote", out[0], "for", threaded.lower(out).compiled.target.name)

(thread := threading.Thread(target=work)).start()
thread.join()
"""


@cl.kernel(grid=(1, 1))
def fill(out, unused=0):
    @cl.compute
    def write():
        out[0] = 7


@T.jit
def eager(out):
    out: T.Tensor((1,), "float32")
    with T.Kernel(1):
        out[0] = 7


@T.jit
def lazy():
    @T.prim_func
    def program(out: T.Tensor((1,), "float32")):
        with T.Kernel(1):
            out[0] = 7

    return program


@contextmanager
def another_thread_tuning():
    begun, may_end = threading.Event(), threading.Event()

    def reference(out):
        begun.set()
        assert may_end.wait(60)
        return np.full(1, 7)

    tuned = cl.autotune(configs={"unused": [1]}, ref_prog=reference, warmup=0, rep=0, cache=False)(fill)
    with ThreadPoolExecutor(1) as pool:
        choice = pool.submit(tuned.tune, np.zeros(1, np.float32))
        try:
            assert begun.wait(60)
            yield
        finally:
            may_end.set()
    assert choice.result().config == {"unused": 1}


@pytest.mark.parametrize("inspect", [cl.check, lambda *call: cl.view(*call).verdict], ids=["check", "view"])
def test_nothing_is_launched_when_another_thread_starts_tuning(inspect):
    out = np.zeros(1, np.float32)
    with ExitStack() as stack:
        verdict = inspect(lambda: (stack.enter_context(another_thread_tuning()), fill(out)))
    assert verdict.status == "proved" and out[0] == 0
    fill(out)
    assert out[0] == 7


def test_a_command_hears_of_launches_while_another_thread_tunes(monkeypatch):
    heard, out = [], np.zeros(1, np.float32)
    monkeypatch.setattr(PROCESS, "observers", [heard.append])
    with another_thread_tuning():
        fill(out)
    assert len(heard) == 1 and heard[0].tensors[0] is out


def test_another_thread_launches_during_a_check():
    ours, theirs = np.zeros((2, 1), np.float32)
    with ThreadPoolExecutor(1) as pool:
        cl.check(lambda: (pool.submit(fill, theirs).result(), fill(ours)))
    assert (ours[0], theirs[0]) == (0, 7)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (["run", "--target", "interpreter"], "wrote 7 for interpreter"),
        (["check"], "threaded: proved"),
        (["build", "--target", "cuda", "-o", "."], "ptx"),
    ],
)
def test_a_command_reaches_the_threads_of_its_script(command, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "script.py").write_text(SCRIPT)
    assert in_process(*command, "script.py") == 0
    assert words in capsys.readouterr().out


@pytest.mark.parametrize(
    "call", [fill, eager, lambda out: lazy()(out), cl.autotune()(fill)], ids=["explicit", "eager", "lazy", "tuned"]
)
def test_defaults_hold_in_their_own_thread_whatever_was_compiled_before(call):
    def target():
        return first_launch(call, torch.zeros(1)).compiled.target.name

    call(torch.zeros(1))
    with ThreadPoolExecutor(1) as pool, session(defaults=Settings("interpreter")):
        assert (target(), pool.submit(target).result()) == ("interpreter", "host")
    assert target() == "host"


def test_a_shortcut_is_not_taken_under_other_defaults():
    kernel, out = fill.using(), torch.zeros(1)
    kernel(out)
    with session(defaults=Settings("tpu")), pytest.raises(cl.ArgumentError, match="unknown target"):
        kernel(out)
