"""Breaks each synchronising statement of a script's kernels in turn, and sees what the checker makes of it.

A mutant that is not rejected must be harmless: proved, and giving the original's very bits in the interpreter under
several random schedules. benchmarks/checker.py tries all mutants of all examples.
"""

import random
import runpy
import sys
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import replace
from io import StringIO
from unittest import mock

from ttl_harness import adapted

from corelane.dataflow import ir, stepping
from corelane.dataflow.analysis.effects import synchronises
from corelane.dataflow.checker.proof import check
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import printer, walk
from corelane.dataflow.stepping.machine import Machine
from corelane.runtime.driver.session import PROCESS
from corelane.runtime.memory.tensors import as_array
from corelane.runtime.targets.interpreter import interpret

SCHEDULES = 3


def miscounted(s):
    """The statement with a value, or the size of its rectangle of cores, out by one."""
    for by in (-1, 1):
        if isinstance(s, ir.Signal | ir.SemaphoreWait):
            yield replace(s, value=ex.add(s.value, by))
        field = "group" if isinstance(s, ir.SharedLoad) else "cores"
        if cores := getattr(s, field, None):
            yield replace(s, **{field: replace(cores, rows=ex.add(cores.rows, by))})
            yield replace(s, **{field: replace(cores, columns=ex.add(cores.columns, by))})


def mutated(body):
    """(how, the statement, the new body) for every mutation."""
    for n, s in enumerate(body):
        before, after = body[:n], body[n + 1 :]
        if synchronises(s) and not isinstance(s, ir.Rebind):
            if not isinstance(s, ir.Copy) or s.cores:  # without a copy of its own, a kernel just does less work
                yield "delete", s, before + after
            yield "duplicate", s, (*before, s, replace(s), *after)
            for wrong in miscounted(s):
                yield "miscount", s, (*before, wrong, *after)
        # An assignment that is moved changes addresses, which is no matter of synchronisation.
        following = next((m for m, each in enumerate(after) if not isinstance(each, ir.Assign)), None)
        if (
            following is not None
            and not isinstance(s, ir.Assign)
            and (synchronises(s) or synchronises(after[following]))
        ):
            yield "swap", s, (*before, *after[: following + 1], s, *after[following + 1 :])
        for field in ("then", "otherwise") if isinstance(s, ir.If) else ("body",) * len(walk.bodies(s)):
            for how, inner, changed in mutated(getattr(s, field)):
                yield how, inner, (*before, replace(s, **{field: changed}), *after)


def mutants(kernel):
    for launch in kernel.launches:
        for program in launch.programs:
            for how, statement, body in mutated(program.body):
                programs = tuple(replace(p, body=body) if p is program else p for p in launch.programs)
                launches = tuple(
                    replace(each, programs=programs) if each is launch else each for each in kernel.launches
                )
                yield how, statement, replace(kernel, launches=launches)


def results(kernel, arrays, scalars, seed):
    """The bytes of the tensors after a run in which threads take random iterations."""
    rng = random.Random(seed)

    def stuttering(stream):
        for event in stream:
            yield event
            yield from [None] * (rng.random() < 0.3)

    class Shuffled(Machine):
        def __init__(self, launch, threads, streams, limit):
            super().__init__(launch, threads, list(map(stuttering, streams)), limit, groups_wait=bool(seed % 2))

        def pause(self, state):
            self.ready.insert(rng.randint(0, len(self.ready)), state)

    copies = [array.copy() for array in arrays]
    with mock.patch.object(stepping, "Machine", Shuffled):
        interpret(kernel, copies, scalars)
    return [array.tobytes() for array in copies]


def judge(kernel, arrays, scalars, every=1):
    """Counts of (how, outcome), and a line on each mutant that is neither rejected nor harmless."""
    original = check(kernel, scalars)
    assert original.status == "proved" and not original.warnings, original
    expected, counts, survivors = results(kernel, arrays, scalars, 0), Counter(), []
    for how, statement, mutant in list(mutants(kernel))[::every]:
        verdict = check(mutant, scalars)
        outcome = type(verdict.error).__name__ if verdict.error else verdict.status
        if outcome == "proved":
            same = all(results(mutant, arrays, scalars, seed) == expected for seed in range(SCHEDULES))
            outcome = "harmless" if same else "proved, other result"
        if outcome != "harmless" and verdict.error is None:
            survivors.append(f"{statement.span}: {how} `{printer.headline(statement)}`: {outcome} {verdict.reason}")
        counts[how, outcome] += 1
    return counts, survivors


def launches_of(script):
    """(kernel, its tensors before the launch, its scalars) for each distinct kernel that a script launches."""
    found = {}

    def note(launch):
        kernel = launch.compiled.kernel
        arrays = [as_array(tensor).copy() for tensor in launch.tensors]
        found.setdefault(launch.compiled.text, (kernel, arrays, stepping.named_scalars(kernel, launch.scalars)))

    with adapted("interpreter"), mock.patch.object(PROCESS, "observers", [note]), redirect_stdout(StringIO()):
        with mock.patch.multiple(sys, argv=[str(script)], path=[*sys.path, str(script.parent)]):
            runpy.run_path(str(script), run_name="__main__")
    return list(found.values())
