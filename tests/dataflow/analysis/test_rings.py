import pytest

from corelane.dataflow import ir
from corelane.dataflow.analysis.rings import RingUse
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import float32

RINGS = {name: ir.Ring(name, float32, (4,), 4) for name in "ab"}
n = ir.Var("n")


def steps(text, take=ir.Reserve):
    """A capital takes a slot of that ring, and a small letter lets one go."""
    release = ir.Push if take is ir.Reserve else ir.Pop
    return tuple(take(ir.Slot(c, RINGS[c.lower()])) if c.isupper() else release(RINGS[c]) for c in text)


def loop(body, stop=n, name="i"):
    return (ir.For(ir.Var(name), ex.ZERO, stop, ex.ONE, body),)


def use(*bodies):
    programs = tuple(ir.Program(f"p{k}", "datamovement", body) for k, body in enumerate(bodies))
    return RingUse(ir.Launch((1, 1), programs, tuple(RINGS.values())))


@pytest.mark.parametrize(
    ("body", "alone", "together"),
    [
        (loop(steps("AaAaBb")), True, True),
        (loop(steps("ABba")), True, True),
        (steps("AAaa"), False, False),
        (steps("ABbBbBba"), True, False),
        (steps("A") + loop(steps("Bb")) + steps("a"), True, False),
        (steps("A") + loop(steps("aA")) + steps("a"), False, False),
        (loop((*steps("A"), ir.If(ex.lt(n, 1), (ir.Continue(),)), *steps("a"))), False, False),
        (loop(steps("A")) + loop(steps("a")), False, False),
    ],
)
def test_how_many_slots_are_held(body, alone, together):
    assert use(body).holds_one(ir.Reserve, RINGS["a"]) == alone
    assert use(body).holds_one(ir.Reserve, *RINGS.values()) == together


m, table = ir.Var("m"), ir.Buffer("table", n.dtype, (1,))


@pytest.mark.parametrize(
    ("consumer", "same", "in_step"),
    [
        (loop(steps("ABab", ir.Wait), name="k"), True, True),
        ((ir.Assign(m, n), *loop(steps("ABab", ir.Wait), m)), True, True),
        (loop(steps("BAab", ir.Wait)), False, True),
        ((ir.Assign(m, ir.Load(table, (ex.ZERO,))), *loop(steps("ABab", ir.Wait), m)), False, True),
        ((ir.Assign(m, n), ir.Assign(m, ex.add(m, 1)), *loop(steps("ABab", ir.Wait), m)), False, True),
        (loop(steps("Aa", ir.Wait)) + loop(steps("BbBb", ir.Wait)), False, False),
    ],
)
def test_matching_loops(consumer, same, in_step):
    found = use(loop(steps("AaBb")), consumer)
    assert found.same_order(*found.launch.programs, RINGS.values()) == same
    assert found.in_step(consumer[-1]) == in_step
