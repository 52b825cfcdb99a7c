"""The tile language as plain Python: blocks run in turn, and every loop is serial. It shares no code with the compiler.

Values are integers, small enough for float32 to hold whatever the order of a sum.
"""

import re
from types import SimpleNamespace

import numpy as np

from fuzz.cases import read_box, write_box
from fuzz.worker import Unsuitable

_EXACT = 1 << 17


def _exact(values):
    if not np.all(np.abs(values) < _EXACT):
        raise Unsuitable("its values grow too large")
    return values


class Buffer:
    """A tensor or a local buffer. An element is an int that remembers where it is, since it may be a tile's corner."""

    def __init__(self, array):
        self.array, self.pad = array, 0

    def _inside(self, index):
        return all(0 <= at < size for at, size in zip(index, self.array.shape, strict=True))

    def __getitem__(self, key):
        key = np.index_exp[key]
        if any(isinstance(at, slice) for at in key):
            spans = [at if isinstance(at, slice) else slice(at, at + 1) for at in key]
            return Region(self, [at.start for at in spans], [at.stop - at.start for at in spans])
        element = Element(self.array[key] if self._inside(key) else self.pad)
        element.buffer, element.index = self, key
        return element

    def __setitem__(self, key, value):
        if self._inside(key := np.index_exp[key]):
            self._check(value)
            self.array[key] = int(value)

    def _check(self, values):
        if self.array.dtype == np.float16 and np.any(np.abs(values) > 2048):
            raise Unsuitable("its values outgrow float16")
        return _exact(values)


class Element(int):
    pass


class Region:
    def __init__(self, buffer, origin, extents):
        self.buffer, self.origin, self.extents = buffer, origin, tuple(extents)

    def read(self):
        return read_box(self.buffer.array, self.origin, self.extents, self.buffer.pad).astype(np.int64)

    def write(self, values):
        write_box(self.buffer.array, self.origin, self.buffer._check(values).reshape(self.extents))


def _region(place, like=None):
    if isinstance(place, Element):
        return Region(place.buffer, place.index, (1,) * (len(place.index) - len(like.extents)) + like.extents)
    return place if isinstance(place, Region) else Region(place, (0,) * place.array.ndim, place.array.shape)


def _pair(a, b):
    known = _region(b if isinstance(a, Element) else a)
    return _region(a, known), _region(b, known)


def _copy(source, destination):
    source, destination = _pair(source, destination)
    destination.write(source.read())


def _fill(place, value):
    _region(place).write(np.full(_region(place).extents, value))


def _gemm(a, b, c, transpose_A=False, transpose_B=False, clear_accum=False):
    left, right, total = (_region(each).read() for each in (a, b, c))
    left, right = left.T if transpose_A else left, right.T if transpose_B else right
    _exact((abs(left) @ abs(right)) // 64)
    _region(c).write(left @ right + (0 if clear_accum else total))


def _reduction(combine):
    def reduce(source, destination, dim, clear):
        result = combine.reduce(_region(source).read(), dim)
        _region(destination).write(result if clear else combine(result, _region(destination).read()))

    return reduce


def _atomic_add(destination, value):
    if isinstance(value, Buffer):
        source, destination = _pair(value, destination)
        destination.write(destination.read() + source.read().reshape(destination.extents))
    else:
        destination.buffer[destination.index] = destination + value


def _indices(*extents):
    return range(extents[0]) if len(extents) == 1 else np.ndindex(*extents)


def _safe_values(values):
    for tensor, value in values.items():
        tensor.pad = value


def _allocate(shape, dtype):
    return Buffer(np.full(shape, 77, np.int64))


MODEL = SimpleNamespace(
    Kernel=_indices,
    Parallel=_indices,
    serial=range,
    Pipelined=lambda count, num_stages: range(count),
    alloc_shared=_allocate,
    alloc_fragment=_allocate,
    alloc_var=lambda dtype: Buffer(np.zeros(1, np.int64)),
    annotate_safe_value=_safe_values,
    copy=_copy,
    fill=_fill,
    gemm=_gemm,
    transpose=lambda a, b: _region(b).write(_region(a).read().T),
    cumsum=lambda a, b, dim: _region(b).write(_region(a).read().cumsum(dim)),
    reduce_sum=_reduction(np.add),
    reduce_max=_reduction(np.maximum),
    reduce_min=_reduction(np.minimum),
    atomic_add=_atomic_add,
    if_then_else=lambda condition, a, b: a if condition else b,
    cast=lambda value, dtype: int(value),
    max=max,
    min=min,
    abs=abs,
    int32=int,
    dynamic=lambda name: None,
    Tensor=lambda *_: Buffer,
    StridedTensor=lambda *_: Buffer,
    prim_func=lambda function: function,
)


def run(load, source, arguments):
    """Run a program. `load` executes its source, given what stands for `T`."""
    looped = re.sub(r"with (T\.Kernel\(.*\)) as (.*):", r"for \2 in \1:", source)
    load(looped, MODEL)["kernel"](*(Buffer(each) if isinstance(each, np.ndarray) else each for each in arguments))
