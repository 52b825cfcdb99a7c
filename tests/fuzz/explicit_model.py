"""The explicit language as plain Python: a thread for each program, and NumPy arrays for slots. It shares no code
with the compiler. Copies happen at once, which is one of the orders that a race-free kernel must be right in."""

import itertools
import threading
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
from random_kernels import numpy_type

from fuzz.cases import read_box, write_box

_DONE = SimpleNamespace(wait=lambda: None)
_WIDE = {"int8": "int32", "uint8": "int32", "int16": "int32", "float16": "float32", "bfloat16": "float32"}


class Block(np.ndarray):
    def __array_finalize__(self, source):
        self.ring, self.release = getattr(source, "ring", None), None

    def store(self, value):
        self[...] = np.asarray(value).astype(self.dtype)

    def __matmul__(self, other):
        wide = _WIDE.get(self.dtype.name, self.dtype)
        return np.matmul(self.astype(wide), other.astype(wide))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.release()


class Tensor:
    """Its boxes are functions from a slot's shape to an origin and extents."""

    def __init__(self, array):
        self.array = array

    def _extents(self, shape):
        return (1,) * (self.array.ndim - len(shape)) + shape

    def at(self, *origin):
        return self, lambda shape: (origin, self._extents(shape))

    def block(self, *index):
        return self, lambda shape: (np.multiply(index, self._extents(shape)), self._extents(shape))

    def __getitem__(self, key):
        key = [at if isinstance(at, slice) else slice(at, at + 1) for at in np.index_exp[key]]
        return self, lambda _: ([at.start for at in key], [at.stop - at.start for at in key])

    def get(self, *index, pad=0):
        return read_box(self.array, index, (1,) * len(index), pad).reshape(())[()]


class Machine:
    """What the cores share. One lock covers it all, and a program holds that unless it is waiting."""

    def __init__(self):
        self.changed, self.objects = threading.Condition(), {}
        self.launches = defaultdict(list)

    def until(self, condition):
        self.changed.notify_all()
        if not self.changed.wait_for(condition, timeout=100):
            raise TimeoutError("the generated program deadlocks")

    def run(self):
        errors = []

        def thread(program):
            with self.changed, np.errstate(all="ignore"):
                try:
                    program()
                except Exception as error:
                    errors.append(error)
                self.changed.notify_all()

        for programs in self.launches.values():
            threads = [threading.Thread(target=thread, args=(program,)) for program in programs]
            for step in ("start", "join"):
                for each in threads:
                    getattr(each, step)()
            if errors:
                raise RuntimeError("the model failed") from errors[0]


class Ring:
    def __init__(self, core, shape, dtype, depth=2):
        self._until, self._core, self._depth = core.machine.until, core.place, depth
        self.memory = core.shared(lambda: np.full((*core.grid, depth, *shape), 99, numpy_type(dtype)))
        self._reserved = self._pushed = self._waited = self._popped = 0

    def _slot(self, number, release):
        slot = self.memory[self._core][number % self._depth].view(Block)
        slot.ring, slot.release = self, release
        return slot

    def reserve(self):
        self._until(lambda: self._reserved - self._popped < self._depth)
        self._reserved += 1
        return self._slot(self._reserved - 1, self.push)

    def wait(self):
        self._until(lambda: self._waited < self._pushed)
        self._waited += 1
        return self._slot(self._waited - 1, self.pop)

    def push(self):
        self._pushed += 1

    def pop(self):
        self._popped += 1

    def on(self, core, block):
        """The elements of another core that match a block of this one's."""
        offset = block.ctypes.data - self.memory[self._core].ctypes.data
        return np.ndarray(block.shape, block.dtype, self.memory[core].view(np.uint8), offset, block.strides)


class Semaphore:
    def __init__(self, core, initial=0):
        self._core, self._counts = core, core.shared(lambda: np.full(core.grid, initial))

    def wait(self, value, reset=None):
        self._core.machine.until(lambda: self._counts[self._core.place] == value)
        if reset is not None:
            self.set(reset)

    def wait_at_least(self, value):
        self._core.machine.until(lambda: self._counts[self._core.place] >= value)

    def set(self, value, to=None):
        for core in self._core.cores(to or self._core.place):
            self._counts[core] = value

    def increment(self, amount=1, to=None):
        for core in self._core.cores(to or self._core.place):
            self._counts[core] += amount


class Pipe:
    def __init__(self, core):
        self._core, self._queues = core, core.shared(lambda: defaultdict(deque))

    def send(self, block, to):
        for core in self._core.cores(to):
            self._queues[self._core.place, core].append(block.copy())
        return _DONE

    def receive(self, block, sender):
        queue = self._queues[sender, self._core.place]

        def wait():
            self._core.machine.until(lambda: queue)
            block[...] = queue.popleft().reshape(block.shape)

        return SimpleNamespace(wait=wait)


class Core:
    """The `corelane` module, as one core sees it."""

    int32, maximum, minimum = int, np.maximum, np.minimum

    def __init__(self, machine, grid, place):
        self.machine, self.grid, self.place = machine, grid, place
        self._launch, self._declared = 0, itertools.count()

    def shared(self, make):
        number = next(self._declared)
        if number not in self.machine.objects:
            self.machine.objects[number] = make()
        return self.machine.objects[number]

    def cores(self, rectangle):
        return itertools.product(*(side if isinstance(side, range) else [side] for side in rectangle))

    def core(self):
        return self.place

    def compute(self, program):
        self.machine.launches[self._launch].append(program)

    datamovement = compute

    def next_launch(self):
        self._launch += 1

    def Tensor(self, shape):
        return Tensor

    def CircularBuffer(self, *arguments):
        return Ring(self, *arguments)

    def Semaphore(self, *arguments):
        return Semaphore(self, *arguments)

    def Pipe(self):
        return Pipe(self)

    def zeros(self, shape, dtype):
        return np.zeros(shape, numpy_type(dtype)).view(Block)

    empty = zeros

    def copy(self, source, destination, pad=0, to=None):
        if isinstance(destination, tuple):
            tensor, box = destination
            origin, extents = box(source.shape)
            write_box(tensor.array, origin, source.reshape(extents))
            return _DONE
        if isinstance(source, tuple):
            tensor, box = source
            source = read_box(tensor.array, *box(destination.shape), pad)
        for elements in [destination.ring.on(core, destination) for core in self.cores(to)] if to else [destination]:
            elements[...] = source.reshape(elements.shape)
        return _DONE

    def shared_load(self, source, slot, across, pad=0):
        self.copy(source, slot, pad)


def run(load, arguments):
    """Run a kernel. `load` gives its module's names, given what stands for `corelane`."""
    machine = Machine()
    grid = load(Core(machine, None, None))["GRID"]
    for place in np.ndindex(grid):
        kernel = load(Core(machine, grid, place))["kernel"]
        kernel(*(Tensor(each) if isinstance(each, np.ndarray) else each for each in arguments))
    machine.run()
