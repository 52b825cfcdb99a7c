"""Iterators, kept reads and Python's objects: a kernel gives what plain Python does, or is refused at the line."""

import collections
import copy
import dataclasses
import functools
import hashlib
import heapq
import inspect
import itertools
import logging
import math
import operator
import pathlib
import random
import re
import types

import numpy as np
import pytest
import torch
from like_python import explicitly, in_python, in_tiles

import corelane as cl
import corelane.tile as T

pytestmark = pytest.mark.filterwarnings("ignore:`o` is written only in part")
Pair = collections.namedtuple("Pair", "a b")
SAME, OF_BLOCKS, REFUSED = [], [], []


def among(cases):
    return lambda function: cases.append(function) or function


def bump(o, i):
    o[i] += 1
    return o[i]


def exchange(o, i):
    old = o[i]
    o[i] = 0
    return old


def neighbours(n):
    for i in range(n):
        yield i, i + 1


class Tally:
    def __init__(self, n=0):
        self.n = n

    def __add__(self, other):
        return Tally(self.n + other)

    @property
    def next(self):
        self.n += 1
        return self.n


@dataclasses.dataclass
class Settings:
    taps: tuple = (1, 2, 3)
    extra: dict = dataclasses.field(default_factory=dict)
    generator: object = dataclasses.field(default_factory=np.random.default_rng)
    log = logging.getLogger("settings")
    numbers = itertools.count()

    def number(self):
        return next(self.numbers)

    @property
    def width(self):
        return len(self.taps)

    @functools.cached_property
    def total(self):
        return sum(self.taps)


SETTINGS = Settings()


# Iterators.


@among(SAME)
def an_iterator_outlives_a_second_trace(x, o):
    pairs, total = zip((1, 2), (3, 4), strict=True), 0
    for _ in range(2):
        for a, b in pairs:
            total += a * b * x[1]
    o[0] = total


@among(SAME)
def an_iterator_is_used_in_one_branch(x, o):
    squares = map(operator.mul, (1, 2), (1, 2))
    if x[0] > 0:
        o[0] = sum(squares)


@among(SAME)
def iterators_are_made_in_a_loop(x, o):
    for _ in range(x[1]):
        for i, j in neighbours(3):
            o[i] += j
        for a, b in itertools.pairwise((x[0], x[1], x[2])):
            o[5] += a * b


@among(SAME)
def a_generator_is_lazy_and_serves_once(x, o):
    scale = 1
    later = (o[i] * scale for i in range(3))
    o[1], scale = 0, 2
    o[6] = sum(later)
    o[7] = sum(later)
    for value in (o[i] for i in range(4)):
        o[2] += value


@among(SAME)
def searches_stop_where_they_are_decided(x, o):
    found = any(bump(o, i) > 101 for i in range(4))
    every = all(bump(o, i) < 106 for i in range(4, 8))
    o[0] = found + 2 * every + 4 * (x[0] in (n for n in (1, 5))) + 8 * next(n for n in range(9) if n > 3)


@among(SAME)
def a_reversed_range_is_not_unrolled(x, o):
    order = reversed(range(5000))
    for i in order:
        o[0] = o[0] // 2 + i * x[0]


@among(REFUSED)
def an_iterator_in_a_loop(x, o):
    items = enumerate("ab")
    for _ in range(x[0]):
        for n, _letter in items:  # what is left of this iterator
            o[0] += n


@among(REFUSED)
def an_iterator_in_both_branches(x, o):
    items = iter([1, 2])
    if x[0] < 0:
        o[0] = sum(items)
    else:
        o[1] = sum(items)  # what is left of this iterator


@among(REFUSED)
def an_iterator_behind_another(x, o):
    items = itertools.count()
    o[0] = x[0] < 0 and next(enumerate(items))[1]
    o[1] = next(items)  # what is left of this iterator


@among(REFUSED)
def a_reversed_loop_twice(x, o):
    order = reversed(range(x[0]))
    for i in order:
        o[0] += i
    for i in order:  # what is left of this iterator
        o[1] += i


# Reads that are kept across a write.


@among(SAME)
def kept_in_containers(x, o):
    _, *rest = 0, o[0]
    named, heap, queue = {}, [], collections.deque((o[0],))
    named.update(a=o[0])
    heapq.heappush(heap, o[0])
    listed = list(map(o.__getitem__, (0, 1)))
    o[0] = 1
    o[1] = rest[0] + named["a"] + heap[0] + queue[0] + listed[0]


@among(SAME)
def kept_in_objects(x, o):
    pair, space, tally = Pair(0, 0)._replace(b=o[0]), types.SimpleNamespace(a=o[0]), Tally(1) + o[0]
    part, method = slice(o[0], None), o[0].__add__
    later = (lambda *given, **named: lambda: given[0] + named["a"])(o[0], a=o[0])
    o[0] = 1
    o[1] = pair.b + space.a + tally.n + part.start + method(x[0]) + later()


@among(SAME)
def kept_by_a_function_that_python_calls(x, o):
    o[2] = sum(map(functools.partial(exchange, o), (0, 1, 0)))


@among(SAME)
def kept_by_a_loop(x, o):
    for value in (o[0], o[1]):
        o[1] = 0
        o[2] += value
    counted = enumerate(range(o[3] - 100), o[4])
    o[3], o[4] = 0, 0
    for n, i in counted:
        o[5] += n * i


def hold(value, o):
    other = bump(o, 1)
    return value - other


@among(SAME)
def kept_by_a_parameter(x, o):
    o[0] = hold(o[1], o)


@among(SAME)
def a_message_is_evaluated_only_on_failure(x, o):
    assert x[0] > 0, f"{bump(o, 0)}"


@among(OF_BLOCKS)
def kept_from_a_block(block, o):
    _, *rest = block + 1, block + 2
    elements, total, tally = list(block), (block * 2).sum, Tally(1) + block
    block[:] = 0
    o[0] = rest[0][1] + elements[2] + total() + tally.n[3]


@among(OF_BLOCKS)
def copied_by_the_library(block, o):
    shallow, (deep,) = copy.copy(block), copy.deepcopy([block])
    block[:] = 0
    o[0] = shallow[1] + deep[2]


@among(OF_BLOCKS)
def summed_while_it_changes(block, o):
    def scaled(n):
        block[:] = block * n
        return block

    o[0] = sum(scaled(n) for n in (2, 3, 4))[1]


# Python's objects.


@among(SAME)
def built_inside_a_branch(x, o):
    if x[0] > 0:
        items, groups, row = [], collections.defaultdict(list), np.zeros(3, int)
        for i in range(3):
            items.append(x[i])
            groups[i % 2].append(i)
        longer = items[:] + [1] * 2
        longer.pop()
        row[1:].fill(2)
        o[0] = sum(longer) + len(groups[0]) + int(row.sum())


@among(SAME)
def changed_in_a_loop_that_is_unrolled(x, o):
    heap, tally, counts, draws = [], [], collections.Counter(), random.Random(0)
    for i in range(4):
        heapq.heappush(heap, -i)
        counts.update("ab")
        tally += [draws.randrange(100) * x[i]]
    o[0] = heap[0] + counts.total() + sum(tally)


@among(SAME)
def only_read_in_a_loop(x, o):
    for _ in range(x[1]):
        SETTINGS.log.debug("tracing")
        o[0] += SETTINGS.width + SETTINGS.total + SETTINGS.extra.get("a", 1) + dataclasses.replace(SETTINGS).width
        o[1] += int(np.prod(SETTINGS.taps)) + math.prod([2, 3]) + np.dtype("f").itemsize + len(re.findall("a", "aa"))


def total_unless_negative(x):
    parts = []
    for i in range(2):
        if x[i] < 0:
            return 0
    for i in range(3):
        parts.append(x[i])
    return sum(parts)


class Scaling:
    def apply(self, value):
        return value * 2


class Shifted(Scaling):
    def apply(self, value):
        return super().apply(value) + 1 if value > 0 else super().apply(value)


@among(SAME)
def a_method_calls_its_base(x, o):
    for i in range(x[1]):
        o[0] += Shifted().apply(x[0] - i)


@among(SAME)
def libraries_fill_their_caches(x, o):
    path, kind = pathlib.PurePath("a", "b"), dataclasses.make_dataclass("Fresh", ["n"])
    for _ in range(x[1]):
        o[0] += len(str(path)) + copy.deepcopy(kind(2)).n


@among(SAME)
def the_elements_of_an_array(x, o):
    taps = np.array([[1, 2], [3, 4]])
    for _ in range(x[1]):
        o[0] += sum(x[0] * tap for tap in taps.flat)


@among(REFUSED)
def an_array_changed_through_its_elements(x, o):
    taps = np.array([[1, 2], [3, 4]])
    if x[0] > 99:
        taps.flat[0] = 7  # constant array
    o[0] = taps[0, 0]


LAYERS = torch.nn.ModuleDict({"first": torch.nn.Linear(2, 3)})


@among(SAME)
def a_layer_of_a_model(x, o):
    for _ in range(x[1]):
        o[0] += LAYERS.first.out_features * LAYERS.first.weight.shape[1]


@among(REFUSED)
def the_greatest_by_a_key(x, o):
    o[0] = max(x[0], x[1], key=abs)  # key


@among(SAME)
def built_after_an_early_return(x, o):
    o[0] = total_unless_negative(x)


@among(SAME)
def a_chosen_list_is_read_before_the_change(x, o):
    a, b = [1], [2]
    chosen = a if x[0] > 0 else b
    o[0] = chosen[0]
    a.append(3)
    o[1] = sum(a)


@among(REFUSED)
def a_library_function_changes_a_list(x, o):
    heap = []
    for _ in range(x[0]):
        heapq.heappush(heap, 1)  # changes a Python list


@among(REFUSED)
def any_method_changes_a_set(x, o):
    members = {1, 2}
    if x[0] < 0:
        members.symmetric_difference_update({1})  # changes a Python set


@among(REFUSED)
def a_subscript_changes_a_dict(x, o):
    counts = collections.defaultdict(int)
    if x[0] < 0:
        o[0] = counts["a"]  # changes a Python defaultdict


@among(REFUSED)
def a_property_changes_its_object(x, o):
    tally = Tally()
    for _ in range(x[0]):
        o[0] += tally.next  # changes a Python Tally


@among(REFUSED)
def a_view_changes_its_array(x, o):
    weights = np.ones(2)
    if x[0] < 0:
        np.negative(weights, out=weights[::-1])  # changes a constant array


@among(REFUSED)
def an_object_that_hides_its_state(x, o):
    digest = hashlib.md5()
    if x[0] < 0:
        digest.update(b"a")  # may change a Python


def noise():
    return random.randrange(100)


@among(REFUSED)
def a_helper_draws(x, o):
    for _ in range(x[0]):
        o[0] += noise()  # draws once


@among(REFUSED)
def a_generator_without_a_seed(x, o):
    for _ in range(x[0]):
        o[0] += int(np.random.default_rng().integers(9))  # draws once


@among(REFUSED)
def a_chosen_list_changes_during_a_loop_over_it(x, o):
    a, b = [1, 2], [3, 4]
    for value in a if x[0] > 0 else b:  # one list or another
        a[1] = 9
        o[0] += value


@among(REFUSED)
def a_change_after_an_early_return(x, o):
    def note(seen):
        for i in range(2):
            if x[i] > 0:
                return
        seen.append(1)  # changes a Python list

    note([])


@among(REFUSED)
def a_chosen_list_is_read_after_the_change(x, o):
    a, b = [1], [2]
    chosen = (a, 0) if x[0] > 0 else (b, 1)
    a[0] = 5
    o[0] = chosen[0][0]  # one list or another


@among(REFUSED)
def the_identity_of_a_chosen_list(x, o):
    a, b = [1], [2]
    o[0] = (a if x[0] > 0 else b) is a  # one object depends on the run


@among(REFUSED)
def a_copy_of_a_tensor(x, o):
    o[0] = copy.copy(x)[0]  # Python cannot copy


@among(REFUSED)
def the_text_of_a_value(x, o):
    o[0] = len("%s" % x[0])  # noqa: UP031  # has no text


@pytest.mark.parametrize("run", [explicitly, in_tiles])
@pytest.mark.parametrize("function", SAME)
def test_same_as_python(function, run):
    assert run(function) == in_python(function)


@pytest.mark.parametrize("function", OF_BLOCKS)
def test_same_as_numpy(function):
    assert explicitly(lambda x, o: function(cl.iota(4) + x[0], o)) == in_python(
        lambda x, o: function(np.arange(4) + x[0], o)
    )


@pytest.mark.parametrize("run", [explicitly, in_tiles])
@pytest.mark.parametrize("function", REFUSED)
def test_refused_at_the_line(function, run):
    lines, first = inspect.getsourcelines(function)
    ((line, words),) = [(first + n, text.rpartition("# ")[2].strip()) for n, text in enumerate(lines) if "# " in text]
    with pytest.raises(cl.CompileError) as caught:
        run(function)
    assert re.search(words, caught.value.message)  # the whole text quotes the line, and so these words too
    assert (caught.value.span.file, caught.value.span.line) == (__file__, line)


def test_a_block_that_a_class_makes_is_one_block():
    class Total:
        def __init__(self):
            self.block = cl.zeros(2, cl.int64)

    def function(x, o):
        total = Total()
        alias = total.block
        alias += x[0]
        o[0] = total.block[1]

    assert explicitly(function)[0] == 5


def test_an_outer_iterator_serves_one_program():
    @cl.kernel(grid=(1, 1), target="interpreter")
    def kernel(o, programs):
        pairs = enumerate((4, 5))
        for _ in range(programs):

            @cl.datamovement
            def move():
                for i, value in pairs:
                    o[i] = value

    kernel(o := np.full(2, -1), 1)
    assert o.tolist() == [4, 5]
    with pytest.raises(cl.CompileError, match="used up by another program"):
        kernel(o, 2)


def test_the_bounds_of_a_loop_are_read_once():
    def function(x, o):
        for _i, _j in T.grid(2, o[0] - 97):
            o[0] -= 1

    assert in_tiles(function)[0] == 100 - 6


def test_a_function_that_only_computes_guards_the_read_that_it_is_given():
    def pick(valid, value):
        return T.if_then_else(valid, value, -1)

    def padded(value, i):
        return pick(i < 4, value)

    def function(x, o):
        local = T.alloc_local((4,), T.int64)
        T.copy(x[0:4], local)
        for i in range(x[0]):
            o[i] = padded(local[i], i)

    assert in_tiles(function)[:5] == [5, 3, -2, 0, -1]
