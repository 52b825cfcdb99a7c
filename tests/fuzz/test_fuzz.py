"""A few seeds of each generator, and the fuzzer's own machinery."""

import os
import re
import runpy
import signal
import sys
import time
from dataclasses import dataclass, replace

import pytest

from corelane import ops
from fuzz import campaign
from fuzz.worker import Failure, Worker, attempt


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", ["movement", "tile", "formats"])
def test_a_target_agrees_with_the_model(kind, seed, target):
    assert attempt(campaign.generate(kind, seed), {"target": target, "check": target == "interpreter"}) is None


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_gathers_and_scatters_agree_with_the_model(seed, target):
    assert attempt(campaign.generate("indexing", seed), {"target": target}) is None


@pytest.mark.parametrize("seed", range(40))
def test_pythons_idioms_give_pythons_result_or_break_a_rule(seed):
    failure = attempt(campaign.generate("python", seed), {"target": "interpreter", "check": False})
    assert failure is None or failure.kind == "rightly refused", failure.detail


def test_a_refusal_is_a_failure_unless_a_rule_is_broken():
    settings = {"target": "interpreter", "check": False}
    case = next(case for seed in range(100) if attempt(case := campaign.generate("python", seed), settings))
    claimed = replace(case, source=re.sub(r"(BREAKS_A_RULE = \w+), True", r"\1, False", case.source))
    assert attempt(claimed, settings).kind == "CompileError"


def test_an_operation_agrees_with_torch_and_a_planted_fault_does_not(monkeypatch):
    case = next(case for seed in range(100) if "ops.softmax" in (case := campaign.generate("ops", seed)).source)
    assert attempt(case, {"target": "host"}) is None
    monkeypatch.setattr("corelane.ops.softmax", lambda x, dim, right=ops.softmax: right(x + x, dim))
    assert attempt(case, {"target": "host"}).kind == "wrong answer"


@dataclass
class Misbehaving:
    how: str

    def check(self):
        if self.how == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(1000 * (self.how == "hang"))


def test_the_run_outlives_a_crash_and_a_hang():
    # Children import a case's class by name, which pytest's own way of importing this file does not allow.
    from fuzz.test_fuzz import Misbehaving

    with Worker(timeout=60) as worker:
        assert worker.run(Misbehaving("crash"), {})[:2] == ("crash", "SIGKILL")
        assert worker.run(Misbehaving("not"), {}) is None
        worker.timeout = 0.2
        assert worker.run(Misbehaving("hang"), {}).kind == "hang"


@pytest.mark.parametrize(
    ("kind", "right", "wrong"), [("movement", "t in range(", "t in range(-1 + "), ("tile", " - ", " + ")]
)
def test_a_planted_fault_is_found(kind, right, wrong, monkeypatch):
    case = campaign.generate(kind, 0)
    faulty, run = replace(case, source=case.source.replace(right, wrong)), type(case).run
    monkeypatch.setattr(type(case), "run", lambda _, arguments, settings: run(faulty, arguments, settings))
    assert attempt(case, {"target": "interpreter", "check": False}).kind == "wrong answer"


@pytest.mark.parametrize(("kind", "culprit", "lines"), [("movement", ".send(", 35), ("tile", "T.gemm(", 20)])
def test_shrinking_leaves_a_short_script_that_runs(kind, culprit, lines, tmp_path, monkeypatch):
    def outcome(case):
        return Failure("wrong answer", "") if culprit in case.source else None

    cases = (campaign.generate(kind, seed) for seed in range(100))
    case = next(case for case in cases if outcome(case) and case.source.count("\n") > 2 * lines)
    small, _ = campaign.shrink(case, outcome(case), outcome, seconds=600)
    assert outcome(small) and small.source.count("\n") <= lines

    (script := tmp_path / "again.py").write_text(campaign.script(small, {"target": "interpreter"}))
    monkeypatch.setattr("sys.path", list(sys.path))
    assert runpy.run_path(str(script))["case"] == small
