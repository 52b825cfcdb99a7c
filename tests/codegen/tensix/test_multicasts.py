"""Neither simulator reserves paths, so the stream of NoC requests is held to the rule here: two multicasts that are in
flight together must not need one virtual channel of one router, unless the first is linked to the second.

wolfpine runs in this process, with its cost model. The routes and the decoding are this file's own. A multicast counts
as in flight until its sender has seen every acknowledgement.
"""

from itertools import product

import numpy as np
import pytest
from blockwise import poisoned
from wormhole_harness import BF16, example, normal

import corelane as cl
from corelane.codegen.tensix import multicasts, noc
from corelane.codegen.tensix.chips import CHIPS
from corelane.runtime.targets.registry import TARGETS
from corelane.runtime.targets.tensix import connection, devices

pytestmark = pytest.mark.slow
WRITE_ACKS = 0x204


def ahead(start, stop, ring):
    """The places from one to another, on a ring that runs one way."""
    turned = ring[ring.index(start) :] + ring[: ring.index(start)]
    return turned[: turned.index(stop) + 1]


def routers(chip, network, sender, start, end):
    """Along x to the first column, along y through the rows, and along x through the columns of each."""
    xs, ys = (list(line[:: -1 if network else 1]) for line in (chip.columns, chip.rows))
    approach = [(x, sender[1]) for x in ahead(sender[0], start[0], xs)]
    descent = [(start[0], y) for y in ahead(sender[1], start[1], ys)]
    return {*approach, *descent, *product(ahead(start[0], end[0], xs), ahead(start[1], end[1], ys))}


class Traffic:
    """Stands in for the connection to a device."""

    name, stride, patience, is_open, has_only_grid = "wolfpine", 50, (200_000, 0), True, True

    def __init__(self):
        self.flights, self.linked, self.clashes, self.channels, self.crossings = {}, set(), [], set(), 0

    def __call__(self, requests):
        if requests[0][0] == "open":
            _, _, self.chip, grid, _ = requests[0]
            self.device = devices.Wolfpine(self.chip, grid)
            return []
        return [getattr(self.device, method)(*arguments) for method, *arguments in requests]

    def close(self):
        self.is_open = False

    def request(self, interface, read):
        control, wormhole = read(0x1C), self.chip.title == "Wormhole"
        if not control & 1 << 5:
            assert interface not in self.linked, "a linked multicast is followed by something else"
            return
        own, corners = (read(0x04) >> 4, read(0x10) >> 4) if wormhole else (read(0x08), read(0x14))
        sender, start, end = ((bits & 63, bits >> 6 & 63) for bits in (own, corners >> 12, corners))
        if wormhole:  # whose own coordinates are not translated
            x, y = (9 - sender[0], 11 - sender[1]) if interface.noc_number else sender
            sender = self.chip.worker(y - 1 - (y > 6), x - 1 - (x > 5))
        lane = interface.noc_number, control >> 13 & 7
        path = routers(self.chip, interface.noc_number, sender, start, end)
        assert control & 1 << 8 and lane[1] in (4, 5)
        self.channels.add(lane)
        for other, flights in self.flights.items():
            for other_lane, other_path in flights if (other, True) != (interface, interface in self.linked) else ():
                self.crossings += other_lane != lane and bool(path & other_path)
                if other_lane == lane and path & other_path:
                    self.clashes.append("its own" if other is interface else "another's")
        self.flights.setdefault(interface, []).append((lane, path))
        (self.linked.add if control & 1 << 6 else self.linked.discard)(interface)


@pytest.fixture
def traffic(monkeypatch, tmp_path):
    from framework.network.tt_noc import NUI

    seen, read, write = Traffic(), NUI.read, NUI.write
    registers = {}

    def reading(interface, address, size):
        if address == WRITE_ACKS and not int.from_bytes(read(interface, 0x240, 4), "little"):  # none is outstanding
            seen.flights.pop(interface, None)
        return read(interface, address, size)

    def writing(interface, address, value, size=None):
        registers[interface, address] = int.from_bytes(value, "little")
        if address == seen.chip.network.go:
            seen.request(interface, lambda at: registers[interface, at])
        return write(interface, address, value, size)

    connection.disconnect()
    monkeypatch.setattr(NUI, "read", reading)
    monkeypatch.setattr(NUI, "write", writing)
    monkeypatch.setattr(connection, "Connection", lambda name, environment: seen)
    monkeypatch.setattr(devices.amendments, "apply", lambda chip: None)  # which would outlast the test
    for variable, value in {"TT_SIM_COST_MODEL": 1, "TT_SIM_FIRMWARE_IDLE": 0, "CORELANE_CACHE_DIR": tmp_path}.items():
        monkeypatch.setenv(variable, str(value))
    yield seen
    connection.disconnect()


def rows_and_columns(target):
    """The senders are on the diagonal, so the middle one multicasts to both sides."""

    @cl.kernel(grid=(3, 3), target=target)
    def share(a, b, out):
        row, column = cl.core()
        left, top = cl.CircularBuffer((32, 160), a.dtype), cl.CircularBuffer((32, 160), b.dtype)

        @cl.datamovement
        def move():
            for step in range(2):
                with left.reserve() as p, top.reserve() as q:
                    cl.shared_load(a[step, row], p, across="row")
                    cl.shared_load(b[step, column], q, across="column")
                with left.wait() as p, top.wait() as q:
                    cl.copy(p[:, 128:], out[row, column, step, 0]).wait()
                    cl.copy(q[:, :32], out[row, column, step, 1]).wait()

    (a, b), out = normal(2, 2, 3, 32, 160, dtype=BF16), poisoned((3, 3, 2, 2, 32, 32), BF16)
    share(a, b, out)
    for row, column in product(range(3), range(3)):
        assert (out[row, column] == np.stack([a[:, row, :, 128:], b[:, column, :, :32]], 1)).all()


def all_gather(target, grid, network=0):
    """Every core writes part of a block to all, page by page, and then sets a flag on all."""
    cores = grid[0] * grid[1]

    @cl.kernel(grid=grid, target=target, check=False)
    def gather(x, out):
        row, column = cl.core()
        me, everyone = row * grid[1] + column, (range(grid[0]), range(grid[1]))
        ring, arrived, flag = cl.CircularBuffer(x.shape, x.dtype, depth=1), cl.Semaphore(), cl.Semaphore()

        if network:

            @cl.datamovement
            def first():
                cl.copy(x[0], cl.empty(x.shape[1:], x.dtype)).wait()

        @cl.datamovement
        def move():
            mine = cl.empty(x.shape[1:], x.dtype)
            cl.copy(x[me], mine).wait()
            with ring.reserve() as slot:
                cl.copy(mine, slot[me], to=everyone).wait()
                flag.set(1, to=everyone)
                arrived.increment(to=everyone)
                arrived.wait(cores)
            with ring.wait() as slot:
                cl.copy(slot, out[me]).wait()

    x, out = normal(cores, 32, 64, dtype=BF16), poisoned((cores, cores, 32, 64), BF16)
    gather(x, out)
    assert (out == x).all()


def piped_all_gather(target):
    @cl.kernel(grid=(1, 3), target=target)
    def gather(x, out):
        _, me = cl.core()
        pipe = cl.Pipe()

        @cl.datamovement
        def move():
            mine, others = cl.empty(x.shape[1:], x.dtype), cl.empty(x.shape, x.dtype)
            cl.copy(x[me], mine).wait()
            arrivals = [pipe.receive(others[n], sender=(0, n)) for n in (0, 1, 2)]
            pipe.send(mine, to=(0, range(3))).wait()
            for arrival in arrivals:
                arrival.wait()
            cl.copy(others, out[me]).wait()

    x, out = normal(3, 32, 128, dtype=BF16), poisoned((3, 3, 32, 128), BF16)
    gather(x, out)
    assert (out == x).all()


@pytest.mark.parametrize("target", CHIPS)
def test_rows_cross_columns_on_different_channels(target, traffic):
    rows_and_columns(target)
    assert traffic.crossings and traffic.channels == {(0, 4), (0, 5)} and not traffic.clashes


@pytest.mark.parametrize(
    ("target", "grid", "network"), [("wormhole", (1, 3), 0), ("blackhole", (3, 1), 1), ("wormhole", (2, 2), 1)]
)
def test_senders_whose_paths_meet_take_turns(target, grid, network, traffic):
    all_gather(target, grid, network)
    assert {lane[0] for lane in traffic.channels} == {network} and not traffic.clashes


def test_so_do_the_senders_of_a_pipe(traffic):
    piped_all_gather("wormhole")
    assert traffic.channels and not traffic.clashes


def test_one_channel_for_rows_and_columns_is_noticed(traffic, monkeypatch):
    monkeypatch.setattr(multicasts, "_route", lambda *_: multicasts.Route(4))
    rows_and_columns("wormhole")
    assert "another's" in traffic.clashes


@pytest.mark.parametrize("run", [lambda: all_gather("wormhole", (1, 3)), lambda: piped_all_gather("wormhole")])
def test_a_missing_lock_is_noticed(run, traffic, monkeypatch):
    monkeypatch.setattr(multicasts, "_route", lambda channel, *_: multicasts.Route(channel))
    run()
    assert "another's" in traffic.clashes


def test_a_sender_that_does_not_await_its_last_is_noticed(traffic, monkeypatch):
    write = noc.Noc.write

    def hasty(self, *arguments):
        self.p.set("linked", 1)
        write(self, *arguments)

    monkeypatch.setattr(noc.Noc, "write", hasty)
    all_gather("wormhole", (1, 2))
    assert "its own" in traffic.clashes


@pytest.mark.parametrize(("name", "grid"), [("matmul", (8, 8)), ("matmul_semaphores", (8, 8))])
def test_a_sender_that_has_its_line_to_itself_takes_no_lock(name, grid):
    kernel = example(name)["matmul"].using(target="wormhole", grid=grid, check=False)
    job = kernel.lower(*normal(3, 256, 256), 32, 32, 32).compiled.job()
    assert not [note for note in TARGETS["wormhole"].build(job, listings=False).notes if "take turns" in note]
