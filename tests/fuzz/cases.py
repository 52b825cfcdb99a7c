"""A generated program with its arguments. The same text runs on a target and on a NumPy model of its language."""

import linecache
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from random_kernels import numpy_type

from corelane.codegen.tensix.chips import CHIPS
from fuzz.choices import Choices, Tape


class Array(NamedTuple):
    """A tensor argument: a view in the middle of a larger array, so that a stray write shows."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    order: tuple[int, ...] = ()  # of the axes in memory, slowest first
    steps: tuple[int, ...] = ()  # along each axis
    special: bool = False  # some values are NaN or infinite
    same_as: str = ""  # another argument, which it is

    def make(self, rng):
        """All the memory, and the view. Values are small integers, so every type computes exactly."""
        rank, margin = len(self.shape), 64
        order, steps = self.order or tuple(range(rank)), self.steps or (1,) * rank
        stored = [self.shape[axis] * abs(steps[axis]) for axis in order]
        values = rng.integers(-8, 9, int(np.prod(stored)) + 2 * margin)
        if self.special:
            values = np.where(
                rng.random(values.shape) < 0.05, rng.choice([np.nan, np.inf, -np.inf], values.shape), values
            )
        memory = values.astype(numpy_type(self.dtype))
        box = memory[margin:-margin].reshape(stored).transpose(np.argsort(order))
        return memory, box[tuple(slice(None, None, step) for step in steps)]


@dataclass(frozen=True)
class Case:
    """Subclasses say how to run `source`, which defines `kernel`, on a target and on the model."""

    source: str
    arguments: tuple[Array | int, ...]
    writer: Callable[[Choices], "Case"] | None = field(default=None, compare=False, repr=False)
    tape: Tape | None = field(default=None, compare=False, repr=False)

    @classmethod
    def written(cls, writer, choices):
        return cls(*writer(choices), writer, choices.tape)

    def simpler(self):
        for tape in self.tape.simpler():
            case = self.written(self.writer, Choices(tape=tape))
            if case.tape.weight < self.tape.weight and case != self:
                yield case

    def spelled(self):
        """Python that makes this case again, as `case`."""
        kind, arguments = type(self), "".join(f"    {argument!r},\n" for argument in self.arguments)
        imports = f"from fuzz.cases import Array\nfrom {kind.__module__} import {kind.__name__}\n"
        return f'{imports}\nsource = """\\\n{self.source}"""\ncase = {kind.__name__}(source, (\n{arguments}))'

    def scope(self, source, **names):
        file = f"<fuzz {hash(source) % 10**8}>"
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
        names |= {"__name__": "fuzzed", "nan": np.nan, "inf": np.inf}
        exec(compile(source, file, "exec"), names)
        return names

    def values(self):
        """Each array's whole memory by name, and the kernel's arguments."""
        rng, memories, views = np.random.default_rng(0), {}, {}
        arrays = [each for each in self.arguments if isinstance(each, Array)]
        for array in arrays:
            if not array.same_as:
                memories[array.name], views[array.name] = array.make(rng)
        return memories, [views[each.same_as or each.name] if each in arrays else each for each in self.arguments]

    def check(self, **settings):
        (wanted, for_model), (memories, for_target) = self.values(), self.values()
        with np.errstate(all="ignore"):
            self.run_model(for_model)
        self.run(for_target, settings)
        # On Tensix, a NaN becomes an infinity in the matrix unit's sums and when it is stored as bfloat16.
        loses_nans = settings.get("target") in CHIPS and (" @ " in self.source or "bfloat16" in self.source)
        for name, memory in memories.items():
            if loses_nans and memory.dtype.kind not in "iub":
                memory[np.isnan(wanted[name]) & np.isinf(memory)] = np.nan
            wide = memory.dtype if memory.dtype.kind in "iu" else np.float64
            np.testing.assert_array_equal(memory.astype(wide), wanted[name].astype(wide), err_msg=f"in `{name}`")


def indented(head, lines):
    return [head, *("    " + line for line in lines or ["pass"])]


def listed(items):
    return ", ".join(map(str, items))


def read_box(array, origin, extents, pad):
    box = np.full(extents, pad, array.dtype)
    inside, part = _overlap(array, origin, extents)
    box[part] = array[inside]
    return box


def write_box(array, origin, box):
    inside, part = _overlap(array, origin, box.shape)
    array[inside] = box[part]


def _overlap(array, origin, extents):
    """Where a box meets an array: the index in the array, and in the box."""
    inside, part = [], []
    for at, extent, size in zip(origin, extents, array.shape, strict=True):
        start = min(max(at, 0), size)
        count = max(min(at + extent, size) - start, 0)
        inside.append(slice(start, start + count))
        part.append(slice(start - at, start - at + count) if count else slice(0))
    return tuple(inside), tuple(part)
