"""Random functions that use Python's iterators, containers and objects around run-time control and writes to memory.

One function is called from a program of either language, and as plain Python on NumPy arrays. It must give Python's
result. If it breaks a rule of docs/language.md, and only then, it may be refused instead.
"""

from types import SimpleNamespace

import numpy as np

import corelane as cl
import corelane.tile as T
from fuzz.cases import Array, Case, indented
from fuzz.choices import Choices, part
from fuzz.worker import Refused, Unsuitable

PRELUDE = """\
import bisect, collections, dataclasses, functools, heapq, itertools, operator, random, types
import numpy as np

Pair = collections.namedtuple("Pair", "a b")
Record = dataclasses.make_dataclass("Record", ["a"])

class Box:
    def __init__(self, a): self.a = a
    def __add__(self, other): return Box(other + 0)
    def __iadd__(self, other):
        self.a += other
        return self
    @property
    def ticket(self):
        self.a += 1
        return self.a

class Reader:
    def __init__(self, o, i): self.a = o[i] + 1

def bump(o, i):
    o[i] += 1
    return o[i]

def swap(o, i):
    old = o[i]
    o[i] = 7
    return old

def naturals():
    n = 0
    while True:
        yield (n := n + 1)

def grow(items):
    items.append(1)
"""

# How `{k}` keeps the element `{r}`, which is `o[{i}]`, and how it gives it back.
KEEPERS = [
    ("_, *{k} = 0, {r}", "{k}[0]"),
    ("{k} = {{}}; {k}.update(a={r})", "{k}['a']"),
    ("{k} = {{}}; {k}.update([('a', {r})]); {k}.setdefault('b', {r})", "{k}['a'] + {k}['b']"),
    ("{k} = dict(a={r}) | dict.fromkeys('b', {r})", "{k}['a'] + {k}['b']"),
    ("{k} = [0]; {k}[:] = {r}, {r}", "{k}[1]"),
    ("{k} = []; {k} += ({r},)", "{k}[0]"),
    ("{k} = []; list.append({k}, {r})", "{k}[0]"),
    ("{k} = [0]; operator.setitem({k}, 0, {r})", "{k}[0]"),
    ("{k} = []; heapq.heappush({k}, {r})", "{k}[0]"),
    ("{k} = collections.deque(({r},))", "{k}[0]"),
    ("{k} = Pair(0, 0)._replace(b={r})", "{k}.b"),
    ("{k} = Pair._make((0, {r}))", "{k}.b"),
    ("{k} = Record({r})", "{k}.a"),
    ("{k} = dataclasses.replace(Record(0), a={r})", "{k}.a"),
    ("{k} = types.SimpleNamespace(); setattr({k}, 'a', {r})", "{k}.a"),
    ("{k} = Box(0) + {r}", "{k}.a"),
    ("{k} = Reader(o, {i})", "{k}.a"),
    ("{k} = functools.partial(operator.add, {r})", "{k}(1)"),
    ("{k} = lambda a={r}: a", "{k}()"),
    ("{k} = (lambda *a, **b: lambda: a[0] + b['c'])({r}, c={r})", "{k}()"),
    ("{k} = slice({r}, None)", "{k}.start"),
    ("{k} = {r}.__add__", "{k}(x[0])"),
    ("{k} = list(map(o.__getitem__, ({i}, 0)))", "{k}[0]"),
    ("{k} = list(map(functools.partial(swap, o), ({i}, {i})))", "{k}[0] - {k}[1]"),
    ("{k} = list(itertools.accumulate(({r}, {r})))", "{k}[1]"),
    ("{k} = list(itertools.chain(({r},), ()))", "{k}[0]"),
    ("{k} = {{n: {r} for n in (0, 1)}}", "{k}[1]"),
    ("{k} = itertools.repeat({r})", "next({k})"),
    ("{k} = (o[n] for n in ({i}, 0))", "sum({k})"),
]
# The same for a block `{b}`, which is written meanwhile.
BLOCK_KEEPERS = [
    ("_, *{k} = {b}", "{k}[0]"),
    ("_, *{k} = 0, {b} + 1", "{k}[0][1]"),
    ("{k} = list({b})", "{k}[1]"),
    ("{k} = []; {k}.extend({b})", "{k}[1]"),
    ("{k} = dict(enumerate({b}))", "{k}[1]"),
    ("{k} = list(map(operator.mul, ({b},), (2,)))", "{k}[0][1]"),
    ("{k} = Box(0) + {b}", "{k}.a[1]"),
    ("{k} = ({b} * 2).sum", "{k}()"),
]
ITERATORS = [
    *(
        "iter([1, 2, 3])",
        "map(abs, (1, -2, 3))",
        "filter(None, (0, 2, 5))",
        "reversed([1, 2, 3])",
        "iter({{1: 0, 4: 0}})",
    ),
    *("reversed(range(4))", "(n * 2 for n in (1, 2, 3))", "(x[n] for n in range(3))", "map(sum, zip((1, 2), (3, 4)))"),
    *("map(sum, enumerate((5, 6)))", "map(sum, enumerate((x[0], x[1])))", "itertools.chain((1,), (2, 3))"),
    *("itertools.islice(naturals(), 3)", "itertools.accumulate((1, 2, 3))", "itertools.islice(itertools.count(2), 3)"),
]
CONSUMERS = [
    *("for v in {k}: {w} += v", "{w} += sum({k})", "{w} += next({k}, 9)", "{w} += len([*{k}])", "{w} += 2 in {k}"),
    *(
        "{w} += sum([v * 2 for v in {k}])",
        "{w} += len(list(zip({k}, (1,))))",
        "for n, v in enumerate({k}): {w} += n * v",
    ),
    *("{w} += max(itertools.chain({k}, (0,)))", "{w} += any(v > 1 for v in {k})"),
]
# An object, ways to change it, and a number that shows the changes.
MUTABLES = [
    (
        "[1, 2]",
        [
            *("{k}.append(3)", "{k} += [4]", "{k}[0] += 1", "heapq.heappush({k}, 5)", "bisect.insort({k}, 2)"),
            *("{k}.__imul__(2)", "list.append({k}, 1)", "operator.iadd({k}, [1])", "grow({k})", "grow(items={k})"),
            *(
                "list(map({k}.append, (1, 2)))",
                "functools.partial({k}.insert, 0)(6)",
                "sorted((1, 2), key=lambda n: grow({k}) or n)",
            ),
        ],
        "sum({k})",
    ),
    ("[[1], [2]]", ["{k}[0].append(3)", "heapq.heappush({k}[1], 5)", "list(map(grow, {k}))"], "sum(map(sum, {k}))"),
    ("{{1, 2, 3}}", ["{k}.difference_update({{1}})", "{k} ^= {{5}}", "{k}.intersection_update({{1}})"], "sum({k})"),
    ("{{'a': 1}}", ["{k}.update(b=2)", "{k} |= {{'c': 3}}", "operator.setitem({k}, 'a', 4)"], "sum({k}.values())"),
    ("collections.defaultdict(int)", ["{k}[len({k})]", "{k}[0] += 2"], "len({k}) + sum({k}.values())"),
    ("collections.Counter()", ["{k}.update('ab')", "{k}.subtract('a')"], "{k}.total()"),
    ("collections.OrderedDict(a=1, b=2)", ["{k}.move_to_end(next(iter({k})))"], "list({k}.values())[0]"),
    ("collections.deque([1, 2, 3])", ["{k}.rotate()", "{k}.appendleft(4)"], "{k}[0]"),
    ("bytearray(1)", ["{k}.append(3)", "{k}.extend(b'a')"], "sum({k})"),
    (
        "np.ones(2, int)",
        ["{k} *= 2", "np.add({k}, 1, out={k})", "{k}[:1].fill(5)", "np.copyto({k}, 3)"],
        "int({k}.sum())",
    ),
    (
        "Box(1)",
        ["{k}.ticket", "setattr({k}, 'a', {k}.a + 1)", "operator.iadd({k}, 2)", "vars({k}).update(a=8)"],
        "{k}.a",
    ),
    ("random.Random(0)", ["{k}.random()", "{k}.shuffle([1, 2, 3])"], "{k}.randrange(99)"),
]


class IdiomCase(Case):
    def run_model(self, arguments):
        try:
            self.scope(self.source, cl=SimpleNamespace(full=np.full, unroll=tuple))["function"](*arguments)
        except (ValueError, IndexError) as error:
            raise Unsuitable(error) from None

    def run(self, arguments, settings):
        scope = self.scope(self.source, cl=cl)
        try:
            (_in_tiles if scope["TILES"] else _explicitly)(scope["function"], settings)(*arguments)
        except cl.CompileError as error:
            if scope["BREAKS_A_RULE"] and error.span.file.startswith("<fuzz"):
                raise Refused(error.message) from None
            raise


def _explicitly(function, settings):
    @cl.kernel(grid=(1, 1), **settings)
    def kernel(x, o):
        @cl.compute
        def compute():
            function(x, o)

    return kernel


def _in_tiles(function, settings):
    @T.jit(**settings)
    def kernel(x: T.Tensor((8,), T.int64), o: T.Tensor((8,), T.int64)):
        with T.Kernel(1):
            function(x, o)

    return kernel


class Writer:
    def __init__(self, draw):
        self.draw, self.tiles, self.names, self.breaks_a_rule = draw, draw.chance(0.35), 0, False
        self.daring = draw.chance(0.5)

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def place(self):
        return f"o[{self.draw.below(8)}]"

    def condition(self):
        return f"x[{self.draw.below(8)}] {self.draw.pick('>', '<')} 0"

    @part
    def controlled(self, lines, at_run_time, name=""):
        """The lines under some control flow. They may assign to `name`."""
        draw, index = self.draw, self.name("i")
        if not at_run_time:
            head = draw.pick("", "if len((1,)):", f"for {index} in (0, 1):", f"for {index} in range(2):")
            return indented(head, lines) if head else lines
        kind = draw.below(5)
        if kind == 3:
            return [*indented(f"if {self.condition()}:", [f"{self.place()} += 1"]), *indented("else:", lines)]
        if kind == 4:
            leave = indented(f"for {index} in range(2):", indented(f"if {self.condition()}:", ["return"]))
            return [*indented(f"def early{index}({name}):", leave + lines), f"early{index}({name})"]
        count = f"x[{draw.below(8)}] % 3"
        return indented([f"if {self.condition()}:", f"for {index} in range({count}):"][kind > 1], lines)

    def risk(self):
        """Whether to break a rule here."""
        risky = self.daring and not self.breaks_a_rule and self.draw.chance(0.6)
        self.breaks_a_rule |= risky
        return risky

    @part
    def kept_read(self, depth):
        k, b, i = self.name("k"), self.name("b"), self.draw.below(8)
        of_block = not self.tiles and self.draw.chance(0.25)
        keep, use = (
            text.format(k=k, b=b, i=i, r=f"o[{i}]")
            for text in self.draw.pick(*(BLOCK_KEEPERS if of_block else KEEPERS))
        )
        start = [f"{b} = cl.full((2,), x[{i}])"] if of_block else []
        write = self.controlled([f"{b}[1] += 3" if of_block else f"o[{i}] += 3"], self.draw.chance(0.3))
        return [*start, *keep.split("; "), *write, *self.body(depth + 1, 1), f"{self.place()} += {use}"]

    @part
    def iterator(self, depth):
        k, risky = self.name("k"), self.risk()

        def use():
            return [self.draw.pick(*CONSUMERS).format(k=k, w=self.place())]

        made = self.draw.pick(*ITERATORS).format()
        # A loop over a reversed range is not unrolled, and a search through data stops where the data says.
        self.breaks_a_rule |= "reversed(range" in made or "x[" in made
        if not risky and self.draw.chance(0.3):
            return [f"{k} = {made}", *indented(f"if {self.condition()}:", use())]
        return [f"{k} = {made}", *self.controlled(use(), risky), *self.body(depth + 1, 1), *use()]

    @part
    def mutation(self, depth):
        k, (made, changes, shown) = self.name("k"), self.draw.pick(*MUTABLES)
        change = self.controlled([self.draw.pick(*changes).format(k=k)], self.risk(), k)
        return [f"{k} = {made.format()}", *change, *self.body(depth + 1, 1), f"{self.place()} += {shown.format(k=k)}"]

    @part
    def chosen_list(self, depth):
        a, b, c = (self.name("k") for _ in range(3))
        choice = self.draw.pick(
            [f"{c} = {a} if {self.condition()} else {b}"],
            [f"{c} = {b}", *indented(f"if {self.condition()}:", [f"{c} = {a}"])],
            [f"{c} = {b}", *indented(f"for _ in range(x[{self.draw.below(8)}] % 2):", [f"{c} = {a}"])],
        )
        change = self.draw.pick(f"{a}[0] = 5", f"{b}.insert(0, 6)", f"heapq.heapreplace({a}, 7)", f"{c}[0] = 8")
        use = f"{self.place()} += {c}[0] + 2 * {a}[0]"
        return [f"{a}, {b} = [1], [2]", *choice, *([change, use] if self.risk() else [use, f"{a}[0] = 9"])]

    @part
    def lazy_generator(self, depth):
        test = f"bump(o, n) {self.draw.pick('>', '<')} {self.draw.between(-3, 3)}"
        call = self.draw.pick(f"any({test} for n in (0, 1, 2))", f"all({test} for n in (3, 4))")
        return [f"{(k := self.name('k'))} = {call}", f"{self.place()} += {k}"]

    @part
    def nested(self, depth):
        return self.controlled(self.body(depth + 1, 2, 1), self.draw.chance(0.7))

    def body(self, depth, most, least=0):
        kinds = self.kept_read, self.iterator, self.mutation, self.chosen_list, self.lazy_generator, self.nested
        lines = []
        for _ in self.draw.repeats(0.5 if depth < 3 else 0, most, least if depth < 4 else 0):
            lines += self.draw.pick(*kinds, *kinds[:3])(depth)
        return lines


def write(draw):
    writer = Writer(draw)
    function = "\n".join(indented("def function(x, o):", writer.body(0, 3, 1)))
    flags = f"TILES, BREAKS_A_RULE = {writer.tiles}, {writer.breaks_a_rule}"
    return f"{PRELUDE}\n{flags}\n\n{function}\n", (Array("x", "int64", (8,)), Array("o", "int64", (8,)))


def random_case(seed):
    return IdiomCase.written(write, Choices(seed))
