"""Which cores hold a buffer, against what a run on the interpreter touches."""

import random
import runpy
from itertools import combinations, product

import numpy as np
import pytest

import corelane as cl
from corelane.dataflow import ir
from corelane.dataflow.analysis import occupancy
from corelane.runtime.targets.interpreter import record

GRID = (2, 3)
CORES = list(product(*map(range, GRID)))
RINGS = 6
SETTLED = ["r == 0", "c != 1", "r + c < 2", "(r * 3 + c) % 2 == 1", "r == 1 and c > 0", "not r or c == 2", "stage == 1"]
OPEN = ["x[0, 0] > 0", "x[0, 1] > 0 and c == 0", "x[1, 0] > 0 or r == 1"]


def program(rng, conditions, depth, jumps, indent="        "):
    lines = []
    for _ in range(rng.randint(1, 3)):
        kind = rng.choice(["use", "use", "assign", "if", "if", "for", "leave"][: 7 if depth else 3])
        if kind == "use":
            ring = f"rings[{rng.randrange(RINGS)}]"
            lines += [f"with {ring}.reserve() as s: cl.copy(x, s).wait()", f"with {ring}.wait(): pass"]
        elif kind == "assign":
            lines.append(f"stage = {rng.choice(['r', 'c', '1 - stage', 'c // 2'])}")
        elif kind == "leave":
            lines.append(f"if {rng.choice(conditions)}: {rng.choice(jumps)}")
        elif kind == "if":
            sides = [program(rng, conditions, depth - 1, jumps, "    ") for _ in range(2)]
            lines += [f"if {rng.choice(conditions)}:", *sides[0], "else:", *sides[1]]
        elif conditions is not SETTLED:
            inner = program(rng, conditions, depth - 1, ["return", "break", "continue"], "    ")
            lines += [f"for _ in range({rng.choice(['2', 'c', 'r * 2', 'c - 1'])}):", *inner]
    return [indent + line for line in lines or ["pass"]]


def held_and_used(seed, conditions, folder):
    rng = random.Random(seed)
    head = f"import corelane as cl\n@cl.kernel(grid={GRID})\ndef kernel(x):\n"
    head += f"    rings = [cl.CircularBuffer(x.shape, x.dtype) for _ in range({RINGS})]\n"
    head += "    @cl.datamovement\n    def move():\n        r, c = cl.core()\n        stage = r\n"
    (path := folder / "kernel.py").write_text(head + "\n".join(program(rng, conditions, 3, ["return"])) + "\n")
    x = np.random.default_rng(seed).standard_normal((2, 2))
    kernel = runpy.run_path(str(path))["kernel"].lower(x).compiled.kernel
    (launch,), (events,) = kernel.launches, record(kernel, [x]).launches
    used = {ring: set() for ring in launch.rings}
    for event in (event for event in events if event.kind == "reserve"):
        used[event.statement.slot.ring].add(event.core)
    return occupancy.holders(kernel, launch), used


@pytest.mark.parametrize("seed", range(15))
def test_it_is_exact_where_the_coordinates_decide(seed, tmp_path):
    held, used = held_and_used(seed, SETTLED, tmp_path)
    assert held == used


@pytest.mark.parametrize("seed", range(25))
def test_no_core_that_uses_a_ring_is_left_out(seed, tmp_path):
    held, used = held_and_used(seed, SETTLED + OPEN, tmp_path)
    assert all(cores <= held[ring] for ring, cores in used.items())


def test_a_core_that_is_written_to_holds_the_ring():
    @cl.kernel(grid=GRID)
    def kernel(x):
        own, landing = (cl.CircularBuffer(x.shape, x.dtype, name=name) for name in ("own", "landing"))

        @cl.datamovement
        def move():
            r, c = cl.core()
            for _ in range(1 if r + c == 0 else 0):
                with own.reserve() as block, landing.reserve() as place:
                    for n in range(2):
                        cl.copy(block, place, to=(r + 1, n + 1)).wait()

    lowered = kernel.lower(np.zeros((2, 2))).compiled.kernel
    held = {storage.name: cores for storage, cores in occupancy.holders(lowered, lowered.launches[0]).items()}
    assert held == {"own": {(0, 0)}, "landing": {(0, 0), (1, 1), (1, 2)}}


@pytest.mark.parametrize("seed", range(30))
def test_buffers_of_one_core_never_overlap(seed):
    rng = random.Random(seed)
    sizes = {ir.Buffer(f"b{n}", cl.int8, (1,)): rng.randint(1, 50) for n in range(8)}
    held = {buffer: frozenset(rng.sample(CORES, rng.randint(1, 3))) for buffer in sizes}
    overlay = occupancy.Overlay(sizes, held)
    bytes_of = {buffer: set(range(at, at + sizes[buffer])) for buffer, at in overlay.offsets.items()}
    assert not any(bytes_of[a] & bytes_of[b] for a, b in combinations(sizes, 2) if held[a] & held[b])
    assert overlay.nbytes == 1 + max(map(max, bytes_of.values()))
