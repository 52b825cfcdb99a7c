import random
from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
from channel_kernels import CASES, arguments

import corelane as cl
from benchmarks.noc_patterns import CHIPS, HARNESS, chip_mesh, read_rows, replay
from corelane.dataflow import stepping
from corelane.dataflow.machine.mesh import find_mesh
from corelane.dataflow.timing import predict
from corelane.dataflow.timing.advice import advise
from corelane.dataflow.timing.breakdown import Breakdown
from corelane.dataflow.timing.network import Flight, Network
from corelane.dataflow.timing.roofline import roofline_of
from corelane.inspection.checking import first_launch
from corelane.runtime.driver import predictions
from examples import matmul_semaphores
from examples.matmul import matmul

ROUND = """
version = 1
[cores]
grid = [4, 4]
clock = "1 GHz"
[memories]
local = "1 MiB"
[compute]
fp32 = "64 FLOP/cycle"
vector = "4 FLOP/cycle"
[dram]
bandwidth = "8 B/cycle"
[network]
link = "32 B/cycle"
banks = [[0, 0]]
[timing]
hop = 10
"""


@pytest.fixture(scope="module")
def round_figures(tmp_path_factory):
    path = tmp_path_factory.mktemp("mesh") / "round.toml"
    path.write_text(ROUND)
    return str(path)


def predicted(kernel, *args, **options):
    compiled = first_launch(kernel, *args).compiled
    return predict(compiled.kernel, compiled.mesh, **options)


def square(size, dtype=ml_dtypes.bfloat16):
    return [np.empty((size, size), dtype) for _ in range(3)]


def finishing_times(mesh, transfers):
    network, ends = Network(mesh), {}
    for number, (source, targets, size, which) in enumerate(transfers):
        flight = Flight(lambda time, number=number: ends.__setitem__(number, time))
        if len(targets) > 1:
            network.multicast(0, flight, source, targets, 1, size, which)
        else:
            network.unicast(0, flight, source, [(targets[0], 1)], size, which, reading=False, gap=0)
    network.run()
    return [ends[number] for number in range(len(transfers))]


def test_transfers_queue_only_where_they_share_a_link(round_figures):
    mesh, flits = find_mesh(round_figures), 3200 // 32 + 1
    alone = ((0, 0), ((0, 2),), 3200, 0)
    assert finishing_times(mesh, [alone, ((1, 0), ((1, 2),), 3200, 0)]) == [flits + 40, flits + 40]
    assert finishing_times(mesh, [alone, ((0, 1), ((0, 3),), 3200, 0)]) == [flits + 40, 2 * flits + 40]
    assert finishing_times(mesh, [((0, 0), ((0, 1), (0, 2), (0, 3)), 3200, 0)]) == [flits + 60]


def test_a_multicast_on_a_torus_goes_down_one_column_and_then_along_the_rows():
    fabric = find_mesh("n150").fabric
    block = [(row, column) for row in (3, 4) for column in (6, 7, 8)]
    for network, trunk in ((0, 6), (1, 8)):
        tree = fabric.tree((1, 2), block, network)
        assert {start[1] for _, start, end in tree if start[1] == end[1]} == {trunk}
        assert {start[0] for _, start, end in tree if start[0] == end[0]} == {1, 3, 4}
        assert len({end for *_, end in tree}) == len(tree) and set(block) <= {end for *_, end in tree}


def test_a_slow_bank_holds_up_the_writes_that_share_its_way():
    def second_end(first_target):
        network, ends = Network(find_mesh("n150")), []
        for core, target in (((0, 0), first_target), ((0, 1), (0, 3))):
            flight = Flight(ends.append if core == (0, 1) else lambda _: None)
            network.unicast(0, flight, core, [(target, 1)], 8192, 0, reading=False, gap=0)
        network.run()
        return ends[0]

    assert second_end(4) > second_end((0, 4)) + 40  # bank 4 is in this row, just before that core


@pytest.mark.parametrize("name", ["n150", "generic", "h100"])
def test_random_traffic_always_arrives(name):
    mesh, rng = find_mesh(name), random.Random(0)
    cores = list(mesh.fabric.place)
    networks = mesh.fabric.networks
    transfers = [
        (rng.choice(cores), tuple(rng.sample(cores, rng.choice([1, 1, 1, 5]))), 4096, rng.randrange(networks))
        for _ in range(1500)
    ]
    assert len(finishing_times(mesh, transfers)) == 1500


def pipeline(depth, **settings):
    @cl.kernel(grid=(1, 1), **settings)
    def scale(x, out):
        blocks, done = cl.CircularBuffer((32, 32), x.dtype, depth=depth), cl.CircularBuffer((32, 32), x.dtype)

        @cl.datamovement
        def read():
            for n in range(10):
                with blocks.reserve() as block:
                    cl.copy(x.block(0, n), block).wait()

        @cl.compute
        def add():
            total = cl.zeros((32, 32))
            for _ in range(10):
                with blocks.wait() as block:
                    total += block * block * 3
            with done.reserve() as result:
                result.store(total)

        @cl.datamovement
        def write():
            with done.wait() as result:
                cl.copy(result, out.block(0, 0)).wait()

    return scale, np.empty((32, 320), np.float32), np.empty((32, 32), np.float32)


def test_a_ring_of_one_serialises_and_a_ring_of_two_overlaps(round_figures):
    move, step, copy = 4096 / 8, 3 * 1024 / 4, 1024 / 4
    shallow, deep = (predicted(*pipeline(depth, mesh=round_figures)) for depth in (1, 2))
    assert shallow.cycles == 10 * (move + step) + copy + move
    assert deep.cycles == move + 10 * step + copy + move
    assert deep.bounds == {"compute": 10 * step, "DRAM": 11 * move, "network": 10 * 4096 / 32}
    roofline = roofline_of(deep)
    assert (roofline.operations, roofline.nbytes, roofline.is_memory_bound) == (30 * 1024, 11 * 4096, False)

    (advice,), _ = advise(shallow, {})
    assert (advice.change, advice.saving) == ("depth 2 on `blocks`", 1 - deep.cycles / shallow.cycles)
    assert "depth=depth" in advice.span.excerpt() and advise(deep, {})[0] == []

    _, computing, _ = Breakdown(shallow.stages[0].schedule).by_program.values()
    waiting = next(activity for activity in computing if activity.state == "input")
    assert computing[waiting] == 10 * move - copy and "blocks.wait()" in waiting.span.excerpt()


def consistent(prediction):
    schedule = prediction.stages[0].schedule
    for event in schedule.events:
        assert all(schedule.end[other] <= schedule.start[event.index] for other in event.after if event.kind != "push")
        assert schedule.end[event.index] >= schedule.start[event.index]
    path = Breakdown(schedule).critical_path
    assert (path[0].start, path[-1].end) == (0, prediction.cycles)
    assert all(a.end == b.start for a, b in pairwise(path))
    assert 0 < max(prediction.bounds.values()) <= prediction.cycles * (1 + 1e-9)
    if prediction.mesh.multicast:
        assert prediction.dram_bytes == stepping.trace(prediction.kernel).traffic()


@pytest.mark.parametrize("mesh", ["generic", "n150", "h100"])
def test_every_kind_of_channel_is_timed_consistently(mesh):
    for kernel, grid in CASES.values():
        consistent(predicted(kernel.using(mesh=mesh), *arguments(grid)))
    consistent(predicted(matmul_semaphores.matmul.using(mesh=mesh), *square(100, np.float32)))


def test_a_receiver_need_not_wait_for_the_other_receivers():
    @cl.kernel(grid=(1, 3), mesh="n150")
    def relay(x):
        pipe, iteration = cl.Pipe(), cl.Semaphore()

        @cl.datamovement
        def move():
            block = cl.empty((32, 32), x.dtype)
            if cl.core()[1] == 0:
                cl.copy(x.block(0, 0), block).wait()
                pipe.send(block, to=(0, range(1, 3))).wait()
            elif cl.core()[1] == 1:
                pipe.receive(block, sender=(0, 0)).wait()
                iteration.increment(to=(0, 2))
            else:
                iteration.wait(1)
                pipe.receive(block, sender=(0, 0)).wait()

    prediction = predicted(relay, np.empty((32, 32), np.float32))
    consistent(prediction)
    _, first, second = prediction.stages[0].schedule.transfers.movements
    assert (first.targets, second.targets) == (((0, 1),), ((0, 2),)) and first.end < second.start


def test_a_shared_cache_serves_repeated_reads():
    prediction = predicted(matmul.using(mesh="h100"), *square(512), 64, 64, 64)
    assert prediction.dram_bytes == (2 * 512**2 * 2, 512**2 * 2)


def test_extrapolation_agrees_with_the_whole_run():
    call = matmul.using(mesh="n150", grid=(2, 2)), *square(1024), 128, 128, 64
    whole, part = predicted(*call), predicted(*call, events=3000)
    assert part.is_extrapolated and not whole.is_extrapolated
    assert part.cycles == pytest.approx(whole.cycles, rel=0.03)
    assert (part.work, part.dram_bytes) == (whole.work, whole.dram_bytes) and whole.work.matrix == 2 * 1024**3


def test_repeated_loads_get_the_advice_to_share_them():
    def weighing(load):
        @cl.kernel(grid=(4, 4), mesh="n150")
        def weigh(x):
            blocks = cl.CircularBuffer((64, 64), x.dtype)

            @cl.datamovement
            def read():
                for n in range(12):
                    with blocks.reserve() as block:
                        load(x.block(cl.core()[0], n), block)
                    with blocks.wait():
                        pass

        return predicted(weigh, np.empty((256, 768), np.float32))

    plain = weighing(lambda source, slot: cl.copy(source, slot).wait())
    by_hand = weighing(lambda source, slot: cl.shared_load(source, slot, across="row"))
    (advice,), _ = advise(plain, {})
    assert advice.change == "a shared load of `x` across each row"
    assert advice.saving == pytest.approx(1 - by_hand.cycles / plain.cycles)


@pytest.mark.parametrize(("fidelity", "published"), [(4, 50.53), ("HiFi2", 69.31)])
def test_the_matmul_is_near_tenstorrents_published_speed(fidelity, published):
    compiled = first_launch(matmul.using(mesh="n150", grid=(8, 8)), *square(4096)).compiled
    prediction = predictions.predict(compiled.kernel, compiled.mesh, fidelity=fidelity, events=40_000)
    assert 2 * 4096**3 / prediction.seconds / 1e12 == pytest.approx(published, rel=0.2)


def test_unknown_rates_are_named_and_a_bad_fidelity_is_refused():
    notes = " ".join(predicted(matmul.using(mesh="tpu_v5e", grid=(1, 1)), *square(256, np.float32)).assumptions)
    assert "rate in fp32 is unknown" in notes and "vector unit's rate is unknown" in notes
    with pytest.raises(cl.ArgumentError, match="fidelity cannot be 7"):
        predicted(matmul.using(mesh="n150"), *square(256), fidelity=7)


@pytest.mark.parametrize("chip", CHIPS)
def test_the_network_agrees_with_real_chips(shared, chip):
    rows = [row for row in read_rows(shared / "data" / "noc" / chip) if row.pattern != "all_to_all" or row.others <= 25]
    sample = random.Random(1).sample(rows, 200)
    errors = [abs(replay(row, chip_mesh(chip), HARNESS[chip]) / row.cycles - 1) for row in sample]
    assert np.median(errors) <= 0.06 and np.percentile(errors, 90) <= 0.15
