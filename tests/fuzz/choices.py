"""Random choices that are written on a tape, so that a simpler tape gives a simpler, and still valid, program."""

import random
from contextlib import contextmanager


class Choices:
    """Draws from a seed, or replays a tape. Zero is always the simplest choice, and a tape that runs out gives it."""

    def __init__(self, seed=None, tape=None):
        self._rng, self._replay = random.Random(seed), None if tape is None else iter(tape)
        self.tape, self.parts = [], []

    def _record(self, fresh, count):
        self.tape.append(fresh if self._replay is None else min(next(self._replay, 0), count - 1))
        return self.tape[-1]

    def below(self, count):
        return self._record(self._rng.randrange(count), count)

    def between(self, low, high):
        return low + self.below(high - low + 1)

    def pick(self, *options):
        return options[self.below(len(options))]

    def chance(self, probability):
        return bool(self._record(int(self._rng.random() < probability), 2))

    def shuffled(self, items):
        rest = list(items)
        return [rest.pop(self.below(len(rest))) for _ in range(len(rest))]

    @contextmanager
    def part(self):
        """Mark choices that can be taken out together."""
        start = len(self.tape)
        yield
        self.parts.append((start, len(self.tape)))

    def repeats(self, probability, most, least=0):
        """Count the turns of a loop, any of which can be taken out."""
        for turn in range(most):
            with self.part():
                if not self.chance(1 if turn < least else probability) and turn >= least:
                    return
                yield turn

    def simpler(self):
        """Tapes with a part missing, the largest first; then with a part zeroed; then with one choice lowered."""
        tape, parts = tuple(self.tape), sorted(self.parts, key=lambda part: part[0] - part[1])
        for start, stop in parts:
            yield tape[:start] + tape[stop:]
        for start, stop in parts:
            yield tape[: start + 1] + (0,) * (stop - start - 1) + tape[stop:]
        for at, value in enumerate(tape):
            for lower in sorted({0, value // 2} - {value}):
                yield (*tape[:at], lower, *tape[at + 1 :])
