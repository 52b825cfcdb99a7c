"""Choosing how cores reach each other, so that the rings and buffers at both ends can stay in shared memory.

| between | a remote copy | a semaphore | a pipe |
| --- | --- | --- | --- |
| cores of a cluster | writes the other's shared memory | is in shared memory | is direct if it can be, or staged |
| any others | writes the ring's mirror in global memory, which a push fetches | is in global memory | is staged |

A pipe that cannot be staged, and a ring that cannot be mirrored, put their blocks in global memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise, product
from typing import TypeAlias, get_args

from corelane.codegen.cuda.architecture import Architecture
from corelane.codegen.cuda.relays import shared_ends
from corelane.codegen.cuda.storage import Owner, Storage, owner, plain, round_up
from corelane.dataflow import ir
from corelane.dataflow.analysis.rings import RingUse
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk

End: TypeAlias = ir.Send | ir.Receive
_Pairs: TypeAlias = set[tuple[int, int]] | None
_LARGEST_CLUSTER = 8
_GROUP = 16  # multiprocessors that surely can hold clusters together, in all but one of a GPU's groups of them
_SHORT, _MOST_SHORT = (
    512,
    1 << 18,
)  # elements of a short message, and of all a pipe's slots for those, which are cleared
_EAGER_DEPTH = 4
_MOST_STAGED = 256 << 20  # bytes, for one pipe


def block_of(end: End) -> ir.Region:
    return end.src if isinstance(end, ir.Send) else end.dst


@dataclass(frozen=True)
class Staging:
    """A pipe's slots in global memory: `depth` for each pair of cores that it connects.

    A core tells its partners apart by the distance between their numbers and its own, modulo `receivers` or `senders`.
    """

    depth: int
    slot_bytes: int
    receivers: int
    senders: int
    lead: int = 0  # if sends are eager: how many may be ahead of their receives
    short_bytes: int = 0  # of a second set of slots, for short messages

    @property
    def channels(self) -> int:
        """For each core."""
        return min(self.receivers, self.senders)


class Links:
    def __init__(self, launch: ir.Launch, architecture: Architecture, private: bool) -> None:
        """`private` says that no order between cores can show in a tensor."""
        self.launch, self.cores = launch, math.prod(launch.grid)
        self.cluster: tuple[int, int] | None = None  # the rectangles of cores that talk only among themselves
        self.staged: dict[ir.Pipe, Staging] = {}
        self.mirrored: set[ir.Ring] = set()
        self.mirror_slots: set[ir.Slot] = set()  # the producers' handles, which name blocks of the mirrors
        self.in_global: dict[Owner, tuple[str, str]] = {}  # with the reason, and the cure
        self.talking = [s for s in walk.launch_statements(launch) if walk.communicates(s)]
        self._untaken: dict[ir.Pipe, int] = {}  # how many messages a receiver may have begun and not yet loaded
        self._pairs: dict[ir.Stmt, _Pairs] = {}
        if self.talking:
            from corelane.codegen.cuda.topology import connections

            self._pairs = connections(launch)
        self._prompt = set(_prompt_pipes(launch) if architecture.clusters else ())
        self.cluster = self._cluster(architecture) if architecture.clusters and self.talking else None
        self._prompt &= set(launch.pipes if self.cluster else ())
        signalled = {s.semaphore for s in self.talking if isinstance(s, ir.Signal) and not self.cluster}
        self.near = [semaphore for semaphore in launch.semaphores if semaphore not in signalled]  # in shared memory
        self.common = dict(self._common_counters())
        for pipe in launch.pipes:
            self._stage(pipe)
        # Whether the order that a message gives two cores can matter to anything but that message.
        self.publishes = not all(private and isinstance(s, End) and s.pipe in self.staged for s in self.talking)
        if self.staged and not self.publishes:
            self._take_short_cuts()
        for s in self.talking if not self.cluster else ():
            if isinstance(s, ir.Copy) and isinstance(s.dst.memory, ir.Slot):
                self._mirror(s.dst.memory.ring)

    @cached_property
    def tables(self) -> dict[object, int]:
        """The bytes of shared memory for semaphores, for each pipe's counts of messages, and for each end's numbers."""
        sizes: dict[object, int] = dict.fromkeys(self.near, 8)
        sizes |= {(pipe, "posted"): 4 * _LARGEST_CLUSTER for pipe in self.launch.pipes if pipe in self._prompt}
        for s in self.talking:
            if isinstance(s, End) and (staging := self.staged.get(s.pipe)):
                keys = staging.receivers if isinstance(s, ir.Send) else staging.senders
                sizes[s] = sizes[s.pipe, type(s)] = 4 * keys
                if staging.lead:
                    sizes[s.pipe, "begun"] = sizes[s.pipe, "receiver"] = 4 * staging.receivers
        return sizes

    def notes(self, direct: Collection[ir.Pipe]) -> Iterator[str]:
        if self.cluster:
            yield f"each {self.cluster[0]} x {self.cluster[1]} cores are a cluster"
        for semaphore, cores in self.common.items():
            if (size := (ex.constant(cores.rows), ex.constant(cores.columns))) != (1, 1):
                yield f"`{semaphore.name}` is one counter for {size[0]} x {size[1]} cores"
        for pipe, staging in self.staged.items():
            staged = f"staged in {staging.depth} slots" + ", and its sends are eager" * bool(staging.lead)
            yield f"`{pipe.name}` is {'direct' if pipe in direct else staged}"

    def _common_counters(self) -> Iterator[tuple[ir.Semaphore, ir.Cores]]:
        """Semaphores whose signals all go to one fixed rectangle. Its cores see the same values, so one has them."""
        signals = [s for s in walk.launch_statements(self.launch) if isinstance(s, ir.Signal)]
        for semaphore in (each for each in self.launch.semaphores if each not in self.near):
            cores, *others = {s.cores for s in signals if s.semaphore is semaphore}
            if cores and not others and all(isinstance(part, ir.Const) for part in walk.operands(cores)):
                yield semaphore, cores

    def _connected(self, statements: Iterable[ir.Stmt]) -> _Pairs:
        found = [self._pairs[s] for s in statements]
        return None if None in found else set().union(*filter(None, found))

    def _cluster(self, architecture: Architecture) -> tuple[int, int] | None:
        (rows, columns), pairs = self.launch.grid, self._connected(self.talking)
        sides = product(*([n for n in range(1, _LARGEST_CLUSTER + 1) if size % n == 0] for size in (rows, columns)))

        def holds(height: int, width: int) -> bool:
            if pairs is None:
                return height * width == self.cores
            tiles = [(n // columns // height, n % columns // width) for n in range(self.cores)]
            return all(tiles[a] == tiles[b] for a, b in pairs)

        shapes = [(h, w) for h, w in sides if 1 < h * w <= _LARGEST_CLUSTER and holds(h, w)]
        if (shape := min(shapes, key=math.prod, default=None)) is None:
            return None
        size, room = math.prod(shape), architecture.multiprocessors
        if size < self.cores and any(isinstance(s, ir.While) for s in walk.launch_statements(self.launch)):
            return None  # it may be polling what any other core writes
        if self.cores > room:  # clusters can take turns, where a whole grid that waits for itself cannot
            return shape
        at_once = room if size == 2 else (room // _GROUP - 1) * (_GROUP // size * size)
        gains = not all(isinstance(s, End) and s.pipe not in self._prompt for s in self.talking)
        return shape if gains and self.cores <= max(at_once, size) else None

    def _stage(self, pipe: ir.Pipe) -> None:
        ends = [s for s in self.talking if isinstance(s, End) and s.pipe is pipe]
        windows = {s: n for program in self.launch.programs for s, n in _windows(program.body, pipe, ())}
        pairs, why, cure = self._connected(ends), "", ""
        if pipe in shared_ends(self.launch):
            why, cure = "several programs use one end of its pipe", "Give each program a pipe of its own."
        elif late := next((s for s in ends if not windows[s]), None):
            why = f"the message of line {late.span.line} is not awaited in the iteration that starts it"
            cure = "Await it there, before the names in it change."
        elif ends:
            # A send that starts has seen the receiver begin all but its latest messages, and so take all but a few.
            sent, begun = (max((windows[s] for s in ends if type(s) is kind), default=1) for kind in get_args(End))
            needed, self._untaken[pipe] = sent + begun, begun
            slot_bytes = round_up(max(block_of(s).nbytes for s in ends), 128)
            staging = Staging(1 << (needed - 1).bit_length(), slot_bytes, self._keys(pairs, 0), self._keys(pairs, 1))
            if self.cores * staging.channels * staging.depth * slot_bytes <= _MOST_STAGED:
                self.staged[pipe] = staging
            else:
                why, cure = "its pipe may connect too many pairs of cores", "Name the cores by their indices alone."
        self.in_global |= {owner(block_of(s).memory): (why, cure) for s in ends if why}

    def _take_short_cuts(self) -> None:
        """Cores that send in a circle keep waiting for their receivers, so that a deadlock among them still shows."""
        is_eager = _is_acyclic(self._connected(self.talking))
        for pipe, staging in self.staged.items():
            if pipe in self._prompt:
                continue
            blocks = [block_of(s) for s in self.talking if isinstance(s, End) and s.pipe is pipe]
            short = max((math.prod(block.shape) for block in blocks if _is_short(block)), default=0)
            depth = max(staging.depth, _EAGER_DEPTH * is_eager)
            lead = (depth - self._untaken[pipe]) * is_eager
            short *= self.cores * staging.channels * depth * short <= _MOST_SHORT
            self.staged[pipe] = replace(staging, depth=depth, lead=lead, short_bytes=round_up(8 * short, 64))

    def is_short(self, end: End) -> bool:
        return end.pipe in self.staged and bool(self.staged[end.pipe].short_bytes) and _is_short(block_of(end))

    def _keys(self, pairs: _Pairs, side: int) -> int:
        """The least modulus under which the partners of each sender (0) or receiver (1) are at different distances."""
        if pairs is None:
            return self.cores
        spans = [(pair[side], (pair[1] - pair[0]) % self.cores) for pair in pairs]
        moduli = range(max(len(pairs) // self.cores, 1), self.cores + 1)
        return next(n for n in moduli if len({(core, distance % n) for core, distance in spans}) == len(spans))

    def _mirror(self, ring: ir.Ring) -> None:
        use, slots = RingUse(self.launch), set[ir.Slot]()
        for program in use.users(ir.Reserve, ring):
            steps = [s for s in walk.statements(program.body) if isinstance(s, ir.Reserve | ir.Wait | ir.Rebind)]
            kinds = {type(s) for s in steps if s.slot.ring is ring}
            own = {s.slot for s in steps if s.slot.ring is ring and not isinstance(s, ir.Wait)}
            waited = {s.slot for s in steps if isinstance(s, ir.Wait)}
            if program.role == "compute" or len(kinds) == 3 or own & waited:
                why = "other cores write it, and its producer computes or also consumes"
                self.in_global.setdefault(ring, (why, "Receive into a circular buffer that does nothing else."))
            slots |= own
        if ring not in self.in_global:
            self.mirrored.add(ring)
            self.mirror_slots |= slots

    def in_bulk(self, home: Callable[[ir.Memory], Storage], storage: Mapping[Owner, Storage]) -> set[ir.Stmt]:
        """The remote copies and the ends of pipes that can move their blocks byte for byte.

        A staged message keeps the order of its bytes if all the ends that it might have agree, and is else row-major.
        """

        def pattern(region: ir.Region) -> object:
            return home(region.memory).shared and region.is_whole and home(region.memory).pattern

        found: set[ir.Stmt] = set()
        for s in self.talking:
            if isinstance(s, ir.Copy) and s.dst.is_whole:
                target = storage[owner(s.dst.memory)]
                found |= {s} if not (self.cluster and target.shared) and pattern(s.src) == target.pattern else set()
        ends = [s for s in self.talking if isinstance(s, End) and s.pipe in self.staged and not self.is_short(s)]
        for end in ends:
            block = block_of(end)
            partners = (block_of(s) for s in ends if s.pipe is end.pipe and block_of(s).nbytes == block.nbytes)
            agreed = pattern(block) and all(pattern(other) == pattern(block) for other in partners)
            found |= {end} if agreed or pattern(block) == plain(owner(block.memory)).pattern else set()
        return found

    def direct(self, home: Callable[[ir.Memory], Storage]) -> Iterator[ir.Pipe]:
        """The pipes whose blocks can go straight from one core's shared memory to another's."""
        for pipe in self._prompt.intersection(self.staged):
            homes = [home(block_of(s).memory) for s in self.talking if isinstance(s, End) and s.pipe is pipe]
            if all(each.shared and each.pattern == homes[0].pattern for each in homes):
                yield pipe

    def alike(self) -> Iterator[tuple[Owner, Owner]]:
        """Memories that exchange whole blocks, which is quickest if they lie alike."""
        sends, receives = ([s for s in self.talking if isinstance(s, kind)] for kind in (ir.Send, ir.Receive))
        moves = [(s.src, s.dst) for s in self.talking if isinstance(s, ir.Copy)]
        moves += [(block_of(a), block_of(b)) for a in sends for b in receives if a.pipe is b.pipe]
        for src, dst in moves:
            if src.is_whole and dst.is_whole and (src.memory.shape, src.dtype) == (dst.memory.shape, dst.dtype):
                yield owner(src.memory), owner(dst.memory)


def _prompt_pipes(launch: ir.Launch) -> Iterator[ir.Pipe]:
    """Those whose messages are whole blocks of one size, each for one core, and awaited at once at both ends."""
    statements = list(walk.launch_statements(launch))
    bodies = [*(program.body for program in launch.programs), *(body for s in statements for body in walk.bodies(s))]
    awaited = {(s, after.transfer) for body in bodies for s, after in pairwise(body) if isinstance(after, ir.Await)}

    def prompt_bytes(end: End) -> int:
        is_awaited = end.transfer is None or (end, end.transfer) in awaited
        return block_of(end).nbytes if is_awaited and block_of(end).is_whole else 0

    for pipe in launch.pipes:
        ends = [s for s in statements if isinstance(s, End) and s.pipe is pipe]
        sizes = set(map(prompt_bytes, ends))
        receivers = [s.cores for s in ends if isinstance(s, ir.Send)]
        if len(sizes) == 1 and 0 not in sizes and 0 < len(receivers) < len(ends):
            if all(cores.rows == cores.columns == ex.ONE for cores in receivers):
                yield pipe


def _is_short(block: ir.Region) -> bool:
    return block.dtype.bits <= 32 and 0 < math.prod(block.shape) <= _SHORT


def _is_acyclic(pairs: _Pairs) -> bool:
    graph = TopologicalSorter[int]()
    for sender, receiver in pairs or ():
        graph.add(receiver, sender)
    try:
        graph.prepare()
    except CycleError:
        return False
    return pairs is not None


def _windows(body: ir.Body, pipe: ir.Pipe, later: tuple[ir.Body, ...]) -> Iterator[tuple[End, int]]:
    """For each end, how many of its kind can start before it is awaited, itself among them; 0 if that is not plain.

    `later` is what follows the branches around the body, innermost first, as far as the nearest loop.
    """
    for n, s in enumerate(body):
        if isinstance(s, End) and s.pipe is pipe:
            yield s, _window(s, [each for part in (body[n + 1 :], *later) for each in part])
        for inner in walk.bodies(s):
            yield from _windows(inner, pipe, (body[n + 1 :], *later) if isinstance(s, ir.If) else ())


def _window(end: End, following: list[ir.Stmt]) -> int:
    if end.transfer is None:
        return 1
    stop = next((n for n, s in enumerate(following) if isinstance(s, ir.Await) and s.transfer is end.transfer), None)
    if stop is None or walk.escapes(between := following[:stop]):
        return 0
    # The Await evaluates the end's operands again.
    changed = {*walk.assigned(between)}
    changed |= {s.slot for s in walk.statements(between) if isinstance(s, ir.Reserve | ir.Wait | ir.Rebind)}  # type: ignore[misc]
    loads = walk.find(end, ir.Load)
    if changed.intersection(walk.find(end, (ir.Var, ir.Slot))) or (between and loads):
        return 0
    others = [
        around
        for s, around in walk.nested(between)
        if isinstance(s, End) and (type(s), s.pipe) == (type(end), end.pipe)
    ]
    looped = any(not isinstance(outer, ir.If) for around in others for outer, _ in around)
    return 0 if looped else 1 + len(others)
