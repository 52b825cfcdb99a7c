import itertools
import random

import plain_integers as plain

from corelane.dataflow import ir
from corelane.dataflow.analysis.accesses import is_dense, is_injective, strided
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.checker.elements import are_digits
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import int8, int32, int64


def test_digits_against_enumeration():
    draw, injective = random.Random(0), 0
    for _ in range(2000):
        digits = [(draw.randint(-9, 9), draw.randint(1, 4)) for _ in range(draw.randrange(4))]
        sums = list(map(sum, itertools.product(*([stride * k for k in range(count)] for stride, count in digits))))
        assert is_dense(digits) == (len(set(sums)) == max(sums) - min(sums) + 1)
        assert is_injective(digits) <= (len(set(sums)) == len(sums))
        assert is_injective(digits) == are_digits((abs(stride), count) for stride, count in digits)
        injective += is_injective(digits)
    assert injective > 1000


def test_a_strided_form_gives_the_index():
    draw, found = random.Random(0), 0
    i, j, n = map(ir.Var, "ijn")
    for _ in range(3000):
        known = {i: (0, 31), j: (0, 7), n: plain.interval(draw, int32)}
        node = plain.expression(draw, [i, j, n], draw.choice([int8, int32, int64]), 2, ("add", "sub", "mul"))
        if form := strided(node, (i, j), Facts(known)):
            found += bool(form.strides)
            assert walk.variables(form.start) <= {n}
            for values in plain.samples(draw, known, 4):
                total = plain.evaluate(form.start, values) + sum(values[v] * k for v, k in form.strides.items())
                assert plain.wrap(total, int64) == plain.evaluate(node, values)
    assert found > 500
