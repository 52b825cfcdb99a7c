"""Integer IR in plain Python, with wrapping, and random expressions to try it on. It shares no logic with ours."""

import operator

from corelane.dataflow import ir
from corelane.dataflow.ir.dtypes import bool_, int8, int16, int32, int64, uint8, uint32, uint64

TYPES = (int8, uint8, int16, int32, uint32, int64, uint64)
COMPARISONS = ("lt", "le", "eq", "ne")
BINARY = ("add", "sub", "mul", "floordiv", "mod", "min", "max", "and", "or", "xor", "shl", "shr")


def wrap(value, dtype):
    if dtype is bool_:
        return int(bool(value))
    value %= 1 << dtype.bits
    return value - (1 << dtype.bits) if dtype.kind == "int" and value >> (dtype.bits - 1) else value


def _apply(name, dtype, a, b=None):
    if name in ("shl", "shr"):
        count = b if 0 <= b < dtype.bits else dtype.bits
        return a << count if name == "shl" else a >> count
    if name in ("floordiv", "mod") and b == 0:
        return 0
    if name in ("neg", "abs", "not"):
        return {"neg": -a, "abs": abs(a), "not": not a if dtype is bool_ else ~a}[name]
    return {"min": min, "max": max, "and": operator.and_, "or": operator.or_}.get(name, getattr(operator, name, None))(
        a, b
    )


def evaluate(node, values):
    match node:
        case ir.Const():
            return int(node.value)
        case ir.Var() | ir.CoreIndex():
            return values.get(node, 0)
        case ir.Cast():
            return wrap(evaluate(node.value, values), node.dtype)
        case ir.Where():
            return evaluate(node.then if evaluate(node.condition, values) else node.otherwise, values)
    return wrap(_apply(node.name, node.args[0].dtype, *(evaluate(arg, values) for arg in node.args)), node.dtype)


def run(body, values, watch):
    """Run scalar statements, calling `watch` before each. It gives the Break or Continue that ended them, if any."""
    for s in body:
        watch(s, values)
        match s:
            case ir.Assign():
                values[s.var] = evaluate(s.value, values)
            case ir.If():
                if jump := run(s.then if evaluate(s.condition, values) else s.otherwise, values, watch):
                    return jump
            case ir.For():
                for counter in range(*(evaluate(x, values) for x in (s.start, s.stop, s.step))):
                    values[s.var] = counter
                    if isinstance(run(s.body, values, watch), ir.Break):
                        break
            case ir.Break() | ir.Continue():
                return s
    return None


def number(draw, dtype):
    """Small numbers, round ones, and those at the ends of the type."""
    low, high = dtype.limits
    choices = [draw.randint(-3, 9), draw.choice([2, 4, 6, 8, 12, 16, 64, 96]), 1 << draw.randrange(dtype.bits)]
    return wrap(draw.choice([*choices, *choices[:2], low + draw.randrange(3), high - draw.randrange(3)]), dtype)


def condition(draw, variables, depth=1):
    if depth and draw.random() < 0.3:
        name = draw.choice(["and", "or", "not"])
        return ir.Op(name, tuple(condition(draw, variables, 0) for _ in range(1 + (name != "not"))), bool_)
    var = draw.choice(variables)
    sides = [var, expression(draw, variables, var.dtype, draw.randrange(2))]
    return ir.Op(draw.choice(COMPARISONS), tuple(draw.sample(sides, 2)), bool_)


def expression(draw, variables, dtype, depth, names=BINARY):
    """Built from bare nodes, so that nothing is folded."""

    def inner(dtype=dtype):
        return expression(draw, variables, dtype, draw.randrange(depth), names)

    if depth == 0:
        var = draw.choice([*variables, None])
        return (
            ir.Const(number(draw, dtype), dtype) if var is None else var if var.dtype is dtype else ir.Cast(var, dtype)
        )
    match draw.randrange(14):
        case 0:
            return ir.Cast(inner(draw.choice(TYPES)), dtype)
        case 1:
            return ir.Where(condition(draw, variables), inner(), inner(), dtype)
        case 2:
            return ir.Op(draw.choice(["neg", "abs", "not"]), (inner(),), dtype)
    name = draw.choice(names)
    constant = draw.random() < (0.8 if name in ("mul", "floordiv", "mod", "shl", "shr") else 0.2)
    left = expression(draw, variables, dtype, depth - 1, names)
    return ir.Op(name, (left, ir.Const(number(draw, dtype), dtype) if constant else inner()), dtype)


def interval(draw, dtype):
    low, high = sorted([draw.choice([0, number(draw, dtype)]), number(draw, dtype)])
    return low, high


def samples(draw, known, count):
    """Values for variables with these ranges, the ends among them."""
    for _ in range(count):
        yield {
            var: draw.choice([low, high, draw.randint(low, high), min(low + draw.randrange(9), high)])
            for var, (low, high) in known.items()
        }


def program(draw, variables, depth, names, in_loop=False):
    """Scalar statements. Most variables are fresh, and some are assigned again or read out of their scope."""
    body, variables = [], list(variables)
    for _ in range(draw.randint(1, 4)):
        kind, fresh = draw.randrange(8 if depth else 4), ir.Var(next(names))
        small = [ir.Op("mod", (expression(draw, variables, int64, 1), ir.Const(7, int64)), int64) for _ in range(2)]
        if kind < 4:
            assignable = [var for var in variables if isinstance(var, ir.Var) and var.name[0] == "v"]
            var = draw.choice(assignable) if assignable and draw.random() < 0.2 else fresh
            body.append(ir.Assign(var, expression(draw, variables, int64, 2)))
            variables.append(var)
        elif kind < 6:
            sides = [program(draw, variables, depth - 1, names, in_loop) for _ in range(2)]
            jump = (draw.choice([ir.Break, ir.Continue])(),) * (in_loop and draw.random() < 0.3)
            body.append(ir.If(condition(draw, variables), sides[0] + jump, sides[1]))
            variables += [s.var for s in sides[0] if isinstance(s, ir.Assign) and draw.random() < 0.3]
        else:
            index, step = ir.Var(f"i{fresh.name}"), ir.Const(draw.choice([1, 1, 2, 3, -1, -2]), int64)
            start = draw.choice([small[0], ir.Const(draw.choice([0, 2, 6]), int64)])
            body.append(
                ir.For(index, start, small[1], step, program(draw, [*variables, index], depth - 1, names, True))
            )
    return tuple(body)
