"""Random choices that are written on a tape, so that a simpler tape gives a simpler, and still valid, program."""

import functools
import random
from contextlib import contextmanager
from typing import NamedTuple


class Tape(NamedTuple):
    """Each part has a tape of its own, so that changing one does not shift the choices of the others."""

    numbers: tuple[int, ...] = ()
    parts: tuple["Tape", ...] = ()

    @property
    def weight(self):
        return len(self.numbers) + sum(self.numbers) + sum(part.weight for part in self.parts)

    def simpler(self):
        """Tapes with a part missing or blank, and then with a number lowered."""
        yield from self._changed(Tape._pruned)
        yield from self._changed(Tape._lowered)

    def _changed(self, change):
        yield from change(self)
        for at, part in enumerate(self.parts):
            yield from (self._spliced(at, other) for other in part._changed(change))

    def _spliced(self, at, *parts):
        return Tape(self.numbers, (*self.parts[:at], *parts, *self.parts[at + 1 :]))

    def _pruned(self):
        for at, part in enumerate(self.parts):
            if part.parts or any(part.numbers):
                yield from (self._spliced(at), self._spliced(at, Tape()))

    def _lowered(self):
        for at, value in enumerate(self.numbers):
            for lower in sorted({0, value // 2} - {value}):
                yield Tape((*self.numbers[:at], lower, *self.numbers[at + 1 :]), self.parts)


class Choices:
    """Draws from a seed, or replays a tape. Zero is always the simplest choice, and a tape that runs out gives it."""

    def __init__(self, seed=None, tape=None):
        self._rng = random.Random(seed) if tape is None else None
        self._old, self._numbers, self._parts = tape or Tape(), [], []

    @property
    def tape(self):
        return Tape(tuple(self._numbers), tuple(self._parts))

    def _record(self, fresh, count):
        old = self._old.numbers[len(self._numbers) :] or (0,)
        self._numbers.append(fresh(self._rng) if self._rng else min(old[0], count - 1))
        return self._numbers[-1]

    def below(self, count):
        return self._record(lambda rng: rng.randrange(count), count)

    def between(self, low, high):
        return low + self.below(high - low + 1)

    def pick(self, *options):
        return options[self.below(len(options))]

    def chance(self, probability):
        return bool(self._record(lambda rng: int(rng.random() < probability), 2))

    def shuffled(self, items):
        rest = list(items)
        return [rest.pop(self.below(len(rest))) for _ in range(len(rest))]

    @contextmanager
    def part(self):
        outer = self._old, self._numbers, self._parts
        self._old, self._numbers, self._parts = (self._old.parts[len(self._parts) :] or (Tape(),))[0], [], []
        try:
            yield
        finally:
            inner = self.tape
            self._old, self._numbers, self._parts = outer
            self._parts.append(inner)

    def repeats(self, probability, most, least=0):
        """Count the iterations of a loop, any of which can be taken out."""
        with self.part():
            for iteration in range(most):
                with self.part():
                    if not self.chance(1 if iteration < least else probability) and iteration >= least:
                        return
                    yield iteration


def part(method):
    """Give a method's choices their own tape. Its object has them as `draw`."""

    @functools.wraps(method)
    def wrapped(self, *arguments, **keywords):
        with self.draw.part():
            return method(self, *arguments, **keywords)

    return wrapped
