"""Random scripts that call a kernel, change an argument or a global that it compiles in, and call it again.

After each call, the kernel's result must be what the same formula gives in plain Python.
"""

from importlib import import_module
from importlib.util import find_spec

import numpy as np

import corelane as cl
import corelane.tile as T
from fuzz.cases import Case, indented
from fuzz.choices import Choices, part

PRELUDE = """\
import collections, dataclasses, enum, fractions, functools, types
import numpy as np

@dataclasses.dataclass(frozen=True)
class Base:
    a: int

@dataclasses.dataclass(frozen=True)
class Derived(Base):
    b: int = 0

@dataclasses.dataclass(frozen=True, slots=True)
class SlottedBase:
    a: int

@dataclasses.dataclass(frozen=True, slots=True)
class Slotted(SlottedBase):
    b: int = 0

@dataclasses.dataclass(frozen=True)
class Uncompared:
    a: int = dataclasses.field(compare=False)

class Plain:
    def __init__(self, a): self.a = a
    def get(self): return self.a
    @property
    def shown(self): return self.a

class Tagged(int):
    pass

def tagged(a):
    value = Tagged(0)
    value.a = a
    return value

def closure(a):
    def get(): return a
    def put(value):
        nonlocal a
        a = value
    get.put = put
    return get

def module(a):
    made = types.ModuleType("settings")
    made.a = a
    return made

def nest(a, depth):
    return [nest(a, depth - 1)] if depth else Plain(a)

Pair = collections.namedtuple("Pair", "a b")
"""

# How to make a holder of the number `{n}`, how to read that from `{h}`, and ways to change it in place.
HOLDERS = [
    ("{n}", "{h}", []),
    ("Derived({n})", "{h}.a", []),
    ("Slotted({n})", "{h}.a", []),
    ("Uncompared({n})", "{h}.a", []),
    ("slice({n}, None)", "{h}.start", []),
    ("range({n}, {n})", "{h}.start", []),
    ("Pair({n}, 0)", "{h}.a", []),
    ("fractions.Fraction({n})", "{h}.numerator", []),
    ("frozenset([{n}])", "min({h})", []),
    ("np.int64({n})", "int({h})", []),
    ("tagged({n})", "{h}.a", ["{h}.a = {n}"]),
    ("Derived([{n}])", "{h}.a[0]", ["{h}.a[0] = {n}"]),
    ("[{n}]", "{h}[-1]", ["{h}[-1] = {n}", "{h}.append({n})"]),
    ("([{n}],)", "{h}[0][0]", ["{h}[0][0] = {n}"]),
    ("dict(a={n})", "{h}['a']", ["{h}['a'] = {n}", "{h}.update(a={n})"]),
    ("dict(a={n}).values()", "min({h})", []),
    ("types.MappingProxyType(dict(a={n}))", "{h}['a']", []),
    ("{{{n}}}", "min({h})", ["{h}.clear(); {h}.add({n})"]),
    ("collections.deque([{n}])", "{h}[0]", ["{h}.appendleft({n})"]),
    ("collections.ChainMap(dict(a={n}))", "{h}['a']", ["{h}['a'] = {n}"]),
    ("collections.UserList([{n}])", "{h}[0]", ["{h}[0] = {n}"]),
    ("bytearray([{n}])", "{h}[0]", ["{h}[0] = {n}"]),
    ("[np.array([{n}])]", "int({h}[0][0])", ["{h}[0][0] = {n}"]),
    ("types.SimpleNamespace(a={n})", "{h}.a", ["{h}.a = {n}"]),
    ("Plain({n})", "{h}.get()", ["{h}.a = {n}"]),
    ("Plain({n})", "{h}.shown", ["{h}.a = {n}"]),
    ("Plain({n}).get", "{h}()", ["{h}.__self__.a = {n}"]),
    ("nest({n}, 12)", "{h}" + "[0]" * 12 + ".a", ["{h}" + "[0]" * 12 + ".a = {n}"]),
    ("type('Settings', (), dict(a={n}))", "{h}.a", ["{h}.a = {n}"]),
    ("type('Settings', (), dict(_a=({n},)))", "{h}._a[0]", ["{h}._a = ({n},)"]),
    ("type('Settings', (), dict(a=({n},)))()", "{h}.a[0]", ["type({h}).a = ({n},)"]),
    ("type('Child', (type('Parent', (), dict(a=[{n}])),), {{}})()", "{h}.a[0]", ["{h}.a[0] = {n}"]),
    ("type('Settings', (), dict(get=lambda self: {n}))()", "{h}.get()", ["type({h}).get = lambda self: {n}"]),
    ("enum.Enum('Mode', dict(ONE=[{n}])).ONE", "{h}.value[0]", ["{h}.value[0] = {n}"]),
    ("module({n})", "{h}.a", ["{h}.a = {n}"]),
    ("module({n})", "getattr({h}, 'a')", ["{h}.a = {n}"]),
    ("closure({n})", "{h}()", ["{h}.put({n})"]),
    ("lambda a={n}: a", "{h}()", ["{h}.__defaults__ = ({n},)"]),
    ("closure([{n}])", "{h}()[0]", ["{h}()[0] = {n}"]),
    ("functools.partial(dict, a={n})", "{h}()['a']", ["{h}.keywords['a'] = {n}"]),
]
KERNELS = [
    """
@cl.kernel(grid=(1, 1), **settings)
def kernel(o, given):
    @cl.compute
    def compute():
        o[0] = {}
""",
    """
@cl.kernel(grid=(1, 1), **settings)
def kernel(o, given):
    value = {}
    @cl.compute
    def compute():
        o[0] = value
""",
    """
@T.jit(**settings)
def kernel(o: T.Tensor((1,), T.int64), given):
    with T.Kernel(1):
        o[0] = {}
""",
    """
@T.jit(**settings)
def factory(given):
    @T.prim_func
    def program(o: T.Tensor((1,), T.int64)):
        with T.Kernel(1):
            o[0] = {}
    return program
def kernel(o, given):
    factory(given)(o)
""",
]


class ChangesCase(Case):
    def check(self, **settings):
        def compare(kernel, given, wanted, times, in_torch):
            for _ in range(times):  # a call that repeats takes a shorter way
                out = np.full(1, -1, np.int64)
                kernel(import_module("torch").from_numpy(out) if in_torch and find_spec("torch") else out, given)
                np.testing.assert_array_equal(out, [wanted])

        self.scope(self.source, cl=cl, T=T, settings=settings, compare=compare)


class Writer:
    def __init__(self, draw):
        self.draw, self.number, self.in_torch = draw, 0, draw.chance(0.3)

    def fresh(self):
        self.number += 1
        return self.number

    def call(self):
        return f"compare(kernel, given, formula(given), {self.draw.pick(1, 4)}, {self.in_torch})"

    @part
    def change(self, name, holder):
        make, _, changes = holder
        # A holder that is dropped first may leave its address to the next.
        text = self.draw.pick("{h} = " + make, "{h} = None; {h} = " + make, *changes, *changes)
        return text.format(h=name, n=self.fresh())

    def script(self):
        holders = {name: self.draw.pick(*HOLDERS) for name in ("given", "GLOBAL")}
        reads = {name: read.format(h=name) for name, (_, read, _) in holders.items()}
        lines = [f"{name} = {make.format(n=self.fresh())}" for name, (make, _, _) in holders.items()]
        lines += indented("def helper():", [f"return {reads['GLOBAL']}"])
        lines += indented("class Reader:", indented("def read(self):", [f"return {reads['GLOBAL']}"]))
        lines.append("READER = Reader()")
        formula = f"{reads['given']} + 100 * {self.draw.pick(reads['GLOBAL'], 'helper()', 'READER.read()')}"
        lines += indented("def formula(given):", [f"return {formula}"])
        lines += [self.draw.pick(*KERNELS).format(formula), self.call()]
        for _ in self.draw.repeats(0.7, 5, 2):
            lines += [self.change(*self.draw.pick(*holders.items())), self.call()]
        return "\n".join(lines)


def write(draw):
    return f"{PRELUDE}\n{Writer(draw).script()}\n", ()


def random_case(seed):
    return ChangesCase.written(write, Choices(seed))
