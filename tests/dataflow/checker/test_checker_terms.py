"""Symbolic values against NumPy: what they say of random expressions must hold for all numbers that are tried."""

import random

import numpy as np
import pytest

from corelane.dataflow import ir
from corelane.dataflow.analysis.dependence import operands
from corelane.dataflow.checker.symbolic import sums
from corelane.dataflow.checker.symbolic.conditions import NOTHING_KNOWN
from corelane.dataflow.checker.symbolic.iterations import MapAccesses
from corelane.dataflow.checker.symbolic.knowledge import are_disjoint, stripes
from corelane.dataflow.checker.symbolic.terms import Terms
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import bool_, int8, int32, int64, uint8, uint64
from corelane.dataflow.stepping import arithmetic

TYPES = int8, uint8, int32, int64, uint64
VARIABLES = [ir.Var(f"v{n}", dtype) for n, dtype in enumerate((int8, int8, uint8, int64))]
BINARY = "add", "add", "sub", "mul", "floordiv", "mod", "min", "max", "and", "or", "xor", "shl", "shr"
SAMPLES = 500


def number(rng, dtype, depth):
    kind = rng.randrange(10) if depth else rng.randrange(3)
    if kind == 0:
        return ex.const(rng.choice([0, 1, 2, 3, 4, 7, 8, 15, 64, -1, -3, *dtype.limits]), dtype)
    if kind < 3:
        return ex.cast(rng.choice(VARIABLES), dtype)
    if kind == 3:
        return ex.cast(rng.choice([number(rng, rng.choice(TYPES), depth - 1), truth(rng, depth - 1)]), dtype)
    if kind == 4:
        return ex.where(truth(rng, depth - 1), number(rng, dtype, depth - 1), number(rng, dtype, depth - 1))
    if kind == 5:
        return ex.op(rng.choice(["neg", "abs", "not"]), number(rng, dtype, depth - 1))
    right = ex.const(rng.choice([1, 2, 3, 4, 7, 8]), dtype) if rng.random() < 0.5 else number(rng, dtype, depth - 1)
    return ex.op(rng.choice(BINARY), number(rng, dtype, depth - 1), right)


def truth(rng, depth):
    kind, dtype = rng.randrange(6) if depth else 0, rng.choice(TYPES)
    if kind < 3:
        return ex.op(rng.choice(["lt", "le", "eq", "ne"]), *(number(rng, dtype, max(depth - 1, 0)) for _ in range(2)))
    if kind == 3:
        return rng.choice([ex.op("not", truth(rng, depth - 1)), ex.cast(number(rng, dtype, depth - 1), bool_)])
    if kind == 4:
        return ex.where(*(truth(rng, depth - 1) for _ in range(3)))
    return ex.op(rng.choice(["and", "or", "xor", "eq", "lt", "min"]), truth(rng, depth - 1), truth(rng, depth - 1))


def computed(node, data):
    with np.errstate(all="ignore"):
        value = data[node] if node in data else arithmetic.compute(node, [computed(x, data) for x in operands(node)])
    return np.broadcast_to(value, SAMPLES)


def samples(seed):
    rng, data = np.random.default_rng(seed), {}
    for var in VARIABLES:
        low, high = var.dtype.limits
        edges = np.array([low, low + 1, high - 1, high, *range(10), *range(max(low, -5), 0)], var.dtype.numpy)
        anything = rng.integers(low, high, SAMPLES, var.dtype.numpy, endpoint=True)
        data[var] = np.where(rng.random(SAMPLES) < 0.7, rng.choice(edges, SAMPLES), anything)
    return data


@pytest.mark.parametrize("seeds", [range(80), pytest.param(range(80, 1200), marks=pytest.mark.slow)])
def test_bounds_and_equalities_hold(seeds):
    data, narrowed = samples(0), 0
    for seed in seeds:
        rng, live = random.Random(seed), np.ones(SAMPLES, bool)
        evaluator = MapAccesses(ir.Map((), (), ()), ())
        tests = [truth(rng, rng.randint(0, 2)) for _ in range(rng.randint(0, 3))]
        for test in tests:
            wanted = int(computed(test, data)[live][0])
            live &= computed(test, data) == wanted
            evaluator.conditions = evaluator.conditions.given(evaluator.exact(test), wanted, wanted)
        nodes = [*tests, *(x for test in tests for x in operands(test)), *VARIABLES]
        nodes += [number(rng, rng.choice(TYPES), rng.randint(1, 3)) for _ in range(4)] + [truth(rng, 2)]
        found = [(evaluator.exact(node), computed(node, data)[live].astype(object)) for node in nodes]
        for (a, ours), (b, theirs) in zip(found, [(0, 0), *found], strict=False):
            for value, numbers in ((a, ours), (sums.sub(a, b), ours - theirs)):
                low, high = evaluator.conditions.bounds(value)
                assert low <= min(numbers) and max(numbers) <= high, seed
                narrowed += (low, high) != NOTHING_KNOWN.bounds(value)
        for condition in nodes[-1:]:
            answers = {answer for _, (answer,) in evaluator.conditions.cases([evaluator.exact(condition)])}
            assert answers >= set(computed(condition, data)[live].tolist()), seed
    assert narrowed > len(seeds)


def test_stripes_are_disjoint_only_if_their_elements_are():
    rng, terms, apart = random.Random(0), Terms(), 0
    for _ in range(1500):
        sides = []
        for _ in range(2):
            origin, extent = rng.randint(-8, 16), rng.randint(1, 3)
            elements = {origin + n for n in range(extent)}
            for _ in range(rng.randint(0, 2)):
                factor, low, count = rng.choice([1, 2, 4, 8, 8, 12, -8]), rng.randint(-2, 1), rng.randint(1, 4)
                origin = sums.add(origin, terms.symbol((low, low + count - 1)), factor)
                elements = {at + factor * n for at in elements for n in range(low, low + count)}
            sides.append((stripes(origin, extent, NOTHING_KNOWN), elements))
        if are_disjoint(sides[0][0], sides[1][0]):
            apart += 1
            assert sides[0][1].isdisjoint(sides[1][1])
    assert apart > 500
