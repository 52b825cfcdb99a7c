"""Random functions that rebind, swap and overwrite blocks under run-time control, against the same on NumPy arrays."""

import random
import runpy
import textwrap

import numpy as np
import pytest
from blockwise import blockwise

BLOCKS, SCALARS = ["a", "b", "c"], ["s", "t"]
MODULE = """
def bump(block, amount):
    block += amount
    return amount


def function(x, n):
    a, b, c, s, t = x + 1, x * 2, x.T - 3, 1, n
{}
    return a + 3 * b - 7 * c + s + 5 * t
"""


class Writer:
    """Fills in templates. Two names never share a block, since a kernel would copy it where NumPy does not."""

    def __init__(self, seed):
        self.random, self.depth, self.loops = random.Random(seed), 0, []

    def __getitem__(self, kind):
        """The text for a `{kind}` in a template."""
        plain, nested = getattr(self, kind)()
        template = self.random.choice(plain + nested if self.depth < 5 else plain)
        self.depth += 1
        text = template.format_map(self)
        self.depth -= 1
        return text

    def name(self):
        return BLOCKS, []

    def number(self):
        return [*SCALARS, *self.loops, "n", "3"], []

    def index(self):
        return ["0", "-1", "{number} % 4", "{name}[0, 1] % 4"], []

    def condition(self):
        return ["{number} % 2 == 0", "{number} % 3 != 1"], []

    def scalar(self):
        nested = ["({scalar} if {condition} else {scalar})", "{block}.sum()", "({scalar} - {scalar})"]
        return ["{number}", "{name}[{index}, {index}]", "bump({name}, {number})"], nested

    def fresh(self):
        nested = ["({block} @ {block})", "({block} * {block} + {scalar})", "({block} - {block}.max(1, keepdims=True))"]
        return ["({name} + {name}[{index}])"], nested

    def block(self):
        return ["x", "{name}", "{name}.T"], ["{fresh}"] * 3

    def statement(self):
        plain = [
            *("{name} = {fresh}", "{name} += {block}", "{name} @= {block}", "{name}[...] = {block}"),
            *("{name}[{index}] = {block}[:, {index}] + 0", "{name}[{index}, {index}] += {scalar}"),
            *("{name}[1:] = {name}[:-1]", "a, b = b, a", "s, t = t, {scalar} % 97"),
            *(
                f"if {{condition}}:\n    {jump}"
                for jump in ["return {fresh}", *["break", "continue"] * len(self.loops)]
            ),
        ]
        return plain, ["if {condition}:\n{body}", "if {condition}:\n{body}\nelse:\n{body}", "{loop}", "{loop}"]

    def body(self):
        self.depth += 1
        statements = "\n".join(self["statement"] for _ in range(self.random.randrange(1, 4)))
        self.depth -= 1
        return [textwrap.indent(statements, "    ")], []

    def loop(self):
        header = f"for i{len(self.loops)} in range({self.random.choice(['n', '3', 's % 3'])}):"
        self.loops.append(f"i{len(self.loops)}")
        body = self["body"]
        self.loops.pop()
        return [f"{header}\n{body}"], []


@pytest.mark.parametrize("seed", range(40))
def test_same_as_numpy(seed, tmp_path):
    writer, path = Writer(seed), tmp_path / "random_function.py"
    path.write_text(MODULE.format(f"{writer['body']}\n{writer['body']}"))
    function, x = runpy.run_path(str(path))["function"], np.arange(16).reshape(4, 4) % 5
    np.testing.assert_array_equal(blockwise(function, x, n=3, target="interpreter", check=False), function(x, 3))
