"""Ranges, divisibility, definitions and the simplifier, held to plain evaluation."""

import itertools
import random

import plain_integers as plain
import pytest

from corelane.dataflow import ir
from corelane.dataflow.analysis.definitions import Definitions
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.analysis.simplify import simplify
from corelane.dataflow.analysis.slices import control_slice
from corelane.dataflow.ir import affine, printer, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import int8, int64
from corelane.dataflow.passes.indices import simplify_indices
from corelane.dataflow.passes.manager import PassContext

n, i, wide = map(ir.Var, ("n", "i", "wide"))
SEEDS = range(4)


def holds(value, found):
    return found.low <= value <= found.high and (value % found.multiple == 0 if found.multiple else value == 0)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_value_is_among_those_predicted(seed):
    draw, informative = random.Random(seed), 0
    for _ in range(1500):
        variables = [ir.Var(name, draw.choice(plain.TYPES)) for name in "abc"]
        known = {var: plain.interval(draw, var.dtype) for var in variables}
        node = plain.expression(draw, variables, draw.choice(plain.TYPES), draw.randint(1, 3))
        found = Facts(known).values(node)
        informative += found[:2] != node.dtype.limits or found.multiple != 1
        for values in plain.samples(draw, known, 8):
            assert holds(plain.evaluate(node, values), found), (printer.expression(node), known, values, found)
    assert informative > 900


@pytest.mark.parametrize("seed", SEEDS)
def test_simplifying_keeps_every_value(seed):
    draw, changed, names = random.Random(seed), 0, ("add", "add", "sub", "mul", "mul", "floordiv", "mod")
    for _ in range(1500):
        known = {n: plain.interval(draw, int64), i: (0, draw.choice([1, 3, 5, 7])), wide: int64.limits}
        divisor = ex.index(draw.choice([2, 3, 4, 6, 8, 64, 1 << 40]))
        inner = plain.expression(draw, [n, n, i, i, wide], int64, draw.randint(1, 3), names)
        quotient, remainder = (ir.Op(name, (inner, divisor), int64) for name in ("floordiv", "mod"))
        node = draw.choice([quotient, remainder, ex.add(ex.mul(quotient, draw.choice([divisor, 4])), remainder)])
        simpler = simplify(node, Facts(known))
        changed += simpler != node
        for values in plain.samples(draw, known, 8):
            assert plain.evaluate(simpler, values) == plain.evaluate(node, values), (printer.expression(node), values)
            assert plain.evaluate(affine.collected(inner), values) == plain.evaluate(inner, values)
    assert changed > 400


@pytest.mark.parametrize(
    ("node", "wanted"),
    [
        (ex.floordiv(ex.mul(n, 64), 2), "n * 32"),
        (ex.floordiv(ex.add(ex.mul(n, 4), i), 4), "n"),
        (ex.mod(ex.add(ex.mul(n, 4), i), 4), "i"),
        (ex.floordiv(ex.add(ex.mul(n, 4), i), 8), "n // 2"),
        (ex.floordiv(ex.add(ex.mul(n, 64), i), 2), "(n * 32) + (i // 2)"),
        (ex.floordiv(ex.floordiv(n, 4), 2), "n // 8"),
        (ex.mod(ex.mod(n, 8), 4), "n % 4"),
        (ex.mod(ex.add(i, 9), 8), "i + 1"),
        (ex.add(ex.mul(ex.floordiv(wide, 4), 4), ex.mod(wide, 4)), "wide"),
        (ex.mod(ex.mul(wide, 8), 4), "0"),
        # These may overflow, which the shorter forms would not.
        (ex.floordiv(ex.mul(wide, 64), 2), "(wide * 64) // 2"),
        (ex.mod(ex.mul(wide, 3), 3), "(wide * 3) % 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_division_and_remainder(node, wanted):
    assert printer.expression(simplify(node, Facts({n: (0, 1000), i: (0, 3)}))) == wanted


def test_overflow_keeps_only_the_powers_of_two():
    facts = Facts({n: (0, 1000)})
    assert facts.values(ex.mul(n, 24)) == (0, 24000, 24)
    assert facts.values(ex.cast(ex.mul(n, 24), int8)) == (-128, 127, 8)
    assert facts.alignment(ex.floordiv(ex.mul(wide, 64), 2)) == 32


def programs(seed):
    """Each with its kernel, and the values that it starts from."""
    draw = random.Random(seed)
    for _ in range(150):
        body = plain.program(draw, [n, ir.CoreIndex(0)], 3, (f"v{k}" for k in itertools.count()))
        launch = ir.Launch((4, 1), (ir.Program("p", "compute", body),))
        starts = [{n: plain.number(draw, int64), ir.CoreIndex(0): draw.randrange(4)} for _ in range(3)]
        yield body, ir.Kernel("k", (), (n,), (launch,)), starts


@pytest.mark.parametrize("seed", SEEDS)
def test_facts_and_definitions_hold_wherever_a_variable_is_read(seed):
    learnt = 0
    for body, kernel, starts in programs(seed):
        facts, everywhere = Facts.at_start(kernel, (4, 1), body), Facts.throughout(kernel, (4, 1), body)
        definitions, at = Definitions(body), {}

        def visit(inner, facts=facts, at=at):
            for s in inner:
                at[s] = {var: facts.values(var) for var in [*walk.variables_read(s), ir.CoreIndex(0)]}
                facts.with_bodies(s, visit)
                facts.passed(s)
            return inner

        def watch(s, values, at=at, everywhere=everywhere, definitions=definitions):
            for var, found in at[s].items():
                value = values.get(var, 0)
                assert holds(value, found) and holds(value, everywhere.values(var))
                assert plain.evaluate(definitions.expanded(var), values) == value

        visit(body)
        learnt += len(definitions.formulas)
        for values in starts:
            plain.run(body, values, watch)
    assert learnt > 300


def assignments(body, values, wanted=lambda s: True):
    """The values that some of a body's assignments give, in the order in which they run."""
    seen = []

    def watch(s, now):
        if isinstance(s, ir.Assign) and wanted(s):
            seen.append((s.var, plain.evaluate(s.value, now)))

    plain.run(body, dict(values), watch)
    return seen


@pytest.mark.parametrize("seed", SEEDS)
def test_a_simplified_program_computes_the_same(seed):
    for body, kernel, starts in programs(seed):
        (simpler,) = simplify_indices(kernel, PassContext()).launches[0].programs
        assert all(assignments(simpler.body, values) == assignments(body, values) for values in starts)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_slice_computes_what_was_wanted(seed):
    dropped = 0
    for body, _, starts in programs(seed):
        wanted = set(walk.find(body, ir.Assign)[-1:]).__contains__
        part = control_slice(body, wanted)
        dropped += len(walk.assigned(body)) - len(walk.assigned(part))
        assert all(assignments(part, values, wanted) == assignments(body, values, wanted) for values in starts)
    assert dropped > 300


def test_shared_subtrees_cost_nothing_more():
    node, body = n, []
    for k in range(200):
        node = ex.add(node, node) if k < 100 else node
        body.append(ir.Assign(ir.Var(f"v{k + 1}"), ex.mul(ir.Var(f"v{k}"), ir.Var(f"v{k}"))))
    assert Facts({n: (0, 1)}).interval(node) == int64.limits
    assert walk.tree_size(Definitions(tuple(body)).expanded(ir.Var("v200"))) <= walk.LARGEST_TREE
