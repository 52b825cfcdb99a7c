"""The current dialect: its tutorials, agreement with Tenstorrent's simulator, and what we add to that."""

import heapq
import re
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from manual import ROOT, quoted
from ttl_harness import TUTORIALS, adapted, run_edited

import corelane as cl
from corelane.compat import ttl, ttnn
from corelane.compat.ttl import utils
from corelane.runtime.driver.session import PROCESS

PROGRAMS = Path(__file__).with_name("ttl_programs.py")
SCRIPTS = sorted(str(path.relative_to(TUTORIALS)) for path in TUTORIALS.glob("*/s*.py"))


def test_the_manual_lists_only_names_that_exist():
    rows = re.findall(r"^\| `?([\w.]+)`? \| (`.*)", (ROOT / "docs/ttlang.md").read_text(), re.MULTILINE)
    owners = {"ttl.block": ttl.block, "ttl.math": ttl.math, "ttl.utils": utils}
    owners |= dict.fromkeys(("devices", "tensors", "types", "arithmetic", "memory", "cores", "meshes"), ttnn)
    listed = [(group, name) for group, element in rows if group in owners for name in " ".join(quoted(element)).split()]
    assert {group for group, _ in listed} == set(owners)
    assert [name for group, name in listed if not hasattr(owners[group], name)] == []


def test_a_net_knows_each_nodes_part():
    @ttl.operation(grid=(4, 1))
    def parts(out):
        marks = ttl.make_dataflow_buffer_like(out, shape=(1, 1))
        net, other = ttl.PipeNet([ttl.Pipe((0, 0), (slice(1, 3), 0))]), ttl.PipeNet([ttl.Pipe((3, 0), (0, 0))])

        @ttl.compute()
        def mark():
            part = net.is_src() + 2 * net.is_dst() + 4 * net.is_active() + 8 * other.is_src()
            marks.reserve().store(ttl.block.fill(part, (1, 1)))

        @ttl.datamovement()
        def write():
            ttl.copy(marks.wait(), out[0, ttl.node(dims=1)])

    out = ttnn.from_torch(torch.full((32, 128), torch.nan))
    with adapted("interpreter"):
        parts(out)
    assert ttnn.to_torch(out)[0, ::32].tolist() == [5, 6, 6, 8]


def kept_by_a_star(block):
    _, *rest = block + 1, block
    return lambda: rest[0]


def kept_by_an_object(block):
    space = SimpleNamespace(block=block)
    return lambda: space.block


def kept_by_an_iterator(block):
    return partial(next, iter((block,)))


def _filled_by(function):
    @ttl.operation(grid=(1, 1))
    def fill(out):
        results = ttl.make_dataflow_buffer_like(out, shape=(1, 1))

        @ttl.compute()
        def compute():
            results.reserve().store(function())

        @ttl.datamovement()
        def write():
            ttl.copy(results.wait(), out[0, 0])

    out = ttnn.from_torch(torch.full((32, 32), torch.nan))
    with adapted("interpreter"):
        fill(out)
    return ttnn.to_torch(out).unique().tolist()


@pytest.mark.parametrize("keep", [kept_by_a_star, kept_by_an_object, kept_by_an_iterator])
def test_a_block_that_is_kept_anywhere_does_not_see_an_update(keep):
    def function():
        block = ttl.block.fill(1, (1, 1))
        kept = keep(block)
        block += block
        return kept() + block * 10

    assert _filled_by(function) == [21]


def test_a_thread_cannot_change_a_list_on_some_nodes():
    def function():
        heap = []
        if ttl.node(dims=1) > 0:
            heapq.heappush(heap, 1)
        return ttl.block.fill(len(heap), (1, 1))

    with pytest.raises(cl.CompileError, match="changes a Python list"):
        _filled_by(function)


def test_all_tutorials_are_found():
    assert len(SCRIPTS) == 15


@pytest.mark.parametrize("name", SCRIPTS)
def test_tutorial(name, tmp_path):
    # Each asserts its own result. The sizes are the smallest that fill the grids and meshes that they name.
    size = "64" if "single_tile" in name else "512" if "multi" in name.replace("multitile", "") else "256"
    script = run_edited(TUTORIALS / name, tmp_path, {r"\b(8192|2048)\b": size}, "host")
    torch.testing.assert_close(script["y"].float(), script["expected_y"].float(), rtol=0.05, atol=1.0)


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    path = tmp_path_factory.mktemp("simulator") / "results.npz"
    command = [sys.executable, "-c", "from ttl.sim.ttlang_sim import main; main()", str(PROGRAMS), str(path)]
    subprocess.run(command, check=True, timeout=120, cwd=path.parent)
    return dict(np.load(path))


@pytest.mark.filterwarnings("ignore::corelane.KernelWarning")
@pytest.mark.slow
def test_agreement_with_the_simulator(simulated, tmp_path):
    with adapted("host"):
        runpy.run_path(str(PROGRAMS))["main"](tmp_path / "ours.npz")
    ours = np.load(tmp_path / "ours.npz")
    assert set(ours) == set(simulated) and len(simulated) == 10
    for name, expected in simulated.items():
        np.testing.assert_allclose(ours[name], expected, rtol=1e-4, atol=1e-4, err_msg=name)


def tiles(high, wide=1):
    return torch.randn(32 * high, 32 * wide, generator=torch.Generator().manual_seed(high))


def run(operation, a, target="interpreter", rows=None):
    out = ttnn.from_torch(torch.full((rows or len(a), a.shape[1]), torch.nan))
    with adapted(target):
        operation(ttnn.from_torch(a), out)
    return ttnn.to_torch(out)


def streaming(body, results):
    """Streams a column of tiles through `body(source, sink)`. The movers leave out every wait, push and pop."""

    @ttl.operation(grid=(1, 1))
    def operation(a, out):
        source, sink = ttl.make_dataflow_buffer_like(a, (1, 1)), ttl.make_dataflow_buffer_like(out, (1, 1))

        @ttl.datamovement()
        def read():
            for n in range(a.shape[0] // 32):
                ttl.copy(a[n, 0], source.reserve())

        @ttl.compute()
        def work():
            with ttl.signpost("work"):
                body(source, sink)

        @ttl.datamovement()
        def write():
            for n in range(results):
                block = sink.wait()
                unused = ttl.copy(block, out[n, 0])  # noqa: F841

    return operation


def two_at_a_time(source, sink):
    for _ in range(2):
        first = source.wait()
        second = source.wait()
        doubled = second * 2
        sink.reserve().store(0.5 * first + doubled + 1e-3)


def skipping(source, sink):
    for n in range(4):
        block = source.wait()
        if n % 2:
            continue
        sink.reserve().store(block)


def chosen_in_a_branch(source, sink):
    for n in range(4):
        if n < 2:
            block = source.wait()
            sign = 1.0
        else:
            block = source.wait()
            sign = -1.0
        sink.reserve().store(block * sign)


def accumulating(source, sink):
    with sink.reserve() as total:
        total.store(ttl.block.fill(1, total.shape))
        for _ in range(4):
            with source.wait() as block:
                total += block @ block


def outliving_its_slot(source, sink):
    for _ in range(4):
        with source.wait() as block:
            turned = ttl.block.transpose(block)
        sink.reserve().store(turned)


def keeping_the_last_total(source, sink):
    total = source.wait() * 1
    first = before = total
    sums = [total * 1]
    for _ in range(3 + ttl.node(dims=1)):
        with source.wait() as block:
            before = total
            total += block
            sums[0] += block
    sink.reserve().store(first + before * total - sums[0])


def asking_about_blocks(source, sink):
    for _ in range(4):
        with source.wait() as block:
            count = len(block) + isinstance(ttl.node(dims=1), int) + (block.layout == ttl.TILE_LAYOUT)
            sink.reserve().store(ttl.math.leaky_relu(block, slope=0.5) * count)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (two_at_a_time, lambda x: 0.5 * x[::2] + 2 * x[1::2] + 1e-3),
        (skipping, lambda x: x[::2]),
        (chosen_in_a_branch, lambda x: torch.cat([x[:2], -x[2:]])),
        (accumulating, lambda x: 1 + (x @ x).sum(0, keepdim=True)),
        (outliving_its_slot, lambda x: x.mT),
        (keeping_the_last_total, lambda x: x[:1] + x[:3].sum(0) * x.sum(0) - x.sum(0)),
        (asking_about_blocks, lambda x: 3 * torch.nn.functional.leaky_relu(x, 0.5)),
    ],
)
def test_what_the_dialect_leaves_out_is_added(body, expected):
    a = tiles(4)
    wanted = expected(a.reshape(4, 32, 32))
    out = run(streaming(body, len(wanted)), a, rows=32 * len(wanted))
    torch.testing.assert_close(out, wanted.reshape(-1, 32), rtol=1e-4, atol=1e-4)


def test_a_tensor_need_not_fill_its_tiles(target):
    a = torch.randn(100, 20)
    torch.testing.assert_close(run(streaming(chosen_in_a_branch, 4), a, target), torch.cat([a[:64], -a[64:]]))


def exchange(width, together):
    """Every node sends its tile to the node opposite."""

    @ttl.operation(grid=(1, width))
    def operation(a, out):
        mine, theirs = (ttl.make_dataflow_buffer_like(a, (1, 1), block_count=1) for _ in range(2))
        net = ttl.PipeNet([ttl.Pipe((0, y), (0, width - 1 - y)) for y in range(width)])

        @ttl.datamovement()
        def move():
            y, group = ttl.node(dims=2)[1], ttl.GroupTransfer()
            with mine.reserve() as block, theirs.reserve() as arrival:
                ttl.copy(a[y, 0], block).wait()
                net.if_src(lambda pipe: group.add(ttl.copy(block, pipe)))
                if not together:
                    group.wait_all()
                net.if_dst(lambda pipe: group.add(ttl.copy(pipe, arrival)))
                group.wait_all()
            with mine.wait(), theirs.wait() as arrival:
                ttl.copy(arrival, out[y, 0]).wait()

    return operation


def test_transfers_in_a_group(target):
    a = tiles(3)
    torch.testing.assert_close(run(exchange(3, True), a, target), a.reshape(3, 32, 32).flip(0).reshape(96, 32))


def test_a_send_needs_its_receiver():
    with pytest.raises(cl.DeadlockError, match=r"test_ttl.py:\d+"):
        run(exchange(2, False), tiles(2))


def test_code_does_not_grow_with_the_number_of_pipes(monkeypatch):
    lines = []
    monkeypatch.setattr(PROCESS, "observers", [lambda call: lines.append(call.compiled.text.count("\n"))])
    for width in (2, 32):
        run(exchange(width, True), tiles(width))
    assert lines[0] == lines[1]


def test_a_callback_may_use_its_pipe_as_a_python_value(target):
    @ttl.operation(grid=(3, 1))
    def operation(a, out):
        mine = ttl.make_dataflow_buffer_like(a, (1, 1))
        inboxes = {x: ttl.make_dataflow_buffer_like(a, (1, 1)) for x in (1, 2)}
        net = ttl.PipeNet([ttl.Pipe(0, 1), ttl.Pipe(1, 2)])

        @ttl.datamovement()
        def send():
            def offer(pipe):
                ttl.copy(a[pipe.dst - 1, 0], mine.reserve())
                ttl.copy(mine.wait(), pipe)

            net.if_src(offer)

        @ttl.datamovement()
        def receive():
            def take(pipe):
                ttl.copy(pipe, inboxes[pipe.dst].reserve())
                ttl.copy(inboxes[pipe.dst].wait(), out[1 - pipe.src, 0])

            net.if_dst(take)

    a = tiles(2)
    torch.testing.assert_close(run(operation, a, target), a.roll(32, 0))


def test_equal_pipes_outside_a_net_are_one_and_stop_no_node():
    @ttl.operation(grid=(3, 1))
    def operation(a, out):
        buffer, lower = ttl.make_dataflow_buffer_like(a, (1, 1)), a[1:4, 0]

        @ttl.datamovement()
        def move():
            x = ttl.node(dims=1)
            with buffer.reserve() as block:
                if x == 1:
                    ttl.copy(ttl.Pipe((0, 0), (1, 0)), block).wait()
                else:
                    ttl.copy(lower[x, 0], block).wait()
            with buffer.wait() as block:
                if x == 0:
                    ttl.copy(block, ttl.Pipe((0, 0), (1, 0))).wait()
                ttl.copy(block, out[x, 0]).wait()

    a = tiles(4)
    assert torch.equal(run(operation, a, rows=96), a.reshape(4, 32, 32)[[1, 1, 3]].reshape(96, 32))


def test_each_pipe_keeps_its_own_spelling():
    @ttl.operation(grid=(2, 2))
    def operation(a, out):
        buffer = ttl.make_dataflow_buffer_like(a, (1, 1))
        net = ttl.PipeNet([ttl.Pipe((0, 0), (slice(0, 2), 1)), ttl.Pipe((1, 1), (0, slice(0, 2)))])

        @ttl.datamovement()
        def move():
            def mark(pipe):
                ttl.copy(a[int(isinstance(pipe.dst[0], slice)), 0], buffer.reserve())
                ttl.copy(buffer.wait(), out[ttl.node(dims=2)[0], 0])

            net.if_src(mark)

    assert torch.equal(run(operation, tiles(2)), tiles(2).roll(32, 0))


def test_a_computed_block_has_its_threads_layout():
    @ttl.operation(grid=(1, 1))
    def operation(a, rows, out):
        tiled = ttl.make_dataflow_buffer_like(a, (1, 1))
        source, sink = (ttl.make_dataflow_buffer_like(rows, (32, 32)) for _ in range(2))

        @ttl.datamovement()
        def move():
            ttl.copy(a[0, 0], tiled.reserve())
            ttl.copy(tiled.wait(), a[0, 0])
            ttl.copy(rows, source.reserve())
            ttl.copy(sink.wait(), out)

        @ttl.compute()
        def work():
            doubled = source.wait() * 2
            sink.reserve().store(doubled + doubled.shape[0])

    rows, out = (ttnn.ones((32, 32), ttnn.float32, ttnn.ROW_MAJOR_LAYOUT) for _ in range(2))
    with adapted("interpreter"):
        operation(ttnn.ones((32, 32)), rows, out)
    assert (ttnn.to_torch(out) == 34).all()


def test_semaphores_order_nodes(target):
    @ttl.operation(grid=(3, 1))
    def operation(a, out):
        buffer, arrived, go = ttl.make_dataflow_buffer_like(a, (1, 1)), ttl.Semaphore(), ttl.Semaphore()

        def move(source, destination):
            ttl.copy(source, buffer.reserve())
            ttl.copy(buffer.wait(), destination)

        @ttl.datamovement()
        def both():
            x = ttl.node(dims=1)
            move(a[x, 0], out[x, 0])
            arrived.get_remote((0, 0)).inc(1)
            if x == 0:
                arrived.wait_ge(3)
                go.get_remote_multicast((slice(0, 3), 0)).set(7)
            go.wait_eq(7)
            move(out[(x + 1) % 3, 0], out[3 + x, 0])

    a = tiles(3)
    torch.testing.assert_close(run(operation, a, target, rows=192), torch.cat([a, a.roll(-32, 0)]))


def test_a_slice_outside_its_tensor(target):
    with pytest.raises(cl.BoundsError, match=r"test_ttl.py:\d+.*a slice of 1 from 1 leaves axis 0 of `out`"):
        run(streaming(skipping, 2), tiles(4), target, rows=32)


def test_a_pipe_outside_the_grid():
    @ttl.operation(grid=(2, 1))
    def operation(a, out):
        net = ttl.PipeNet([ttl.Pipe((0, 0), (slice(1, 3), 0))])

        @ttl.datamovement()
        def move():
            net.if_src(lambda pipe: None)

    with pytest.raises(cl.BoundsError, match=r"leaves the grid, which is \(2, 1\)"):
        run(operation, tiles(1))


def test_a_second_call_compiles_nothing(monkeypatch):
    seen = []
    monkeypatch.setattr(PROCESS, "observers", [lambda call: seen.append(call.compiled)])
    operation = exchange(2, True)
    for _ in range(2):
        run(operation, tiles(2))
    assert seen[0] is seen[1]


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_collectives_on_a_mesh_of_devices(axis):
    mesh, whole = ttnn.open_mesh_device(ttnn.MeshShape(2, 3)), torch.randn(4, 6)
    tensor = ttnn.from_torch(whole, mesh_mapper=ttnn.ShardTensor2dMesh(mesh, (2, 3), dims=(0, 1)))
    shards = whole.reshape(2, 2, 3, 2).transpose(1, 2)
    assert tensor.shape == (2, 2) and torch.equal(ttnn.to_torch(tensor), whole)
    total = shards.sum((0, 1) if axis is None else axis, keepdim=True).expand(2, 3, 2, 2)
    torch.testing.assert_close(torch.stack(ttnn.all_reduce(tensor, cluster_axis=axis).shards), total.flatten(0, 1))
    group = {None: shards, 0: shards[:, 2], 1: shards[1]}[axis]
    assert torch.equal(ttnn.all_gather(tensor, 0, cluster_axis=axis).shards[5], group.reshape(-1, 2))


def test_tensors_must_fit_their_mesh():
    mesh = ttnn.open_mesh_device(ttnn.MeshShape(1, 4))
    with pytest.raises(cl.ArgumentError, match="does not divide among 4 devices"):
        ttnn.from_torch(torch.ones(6, 2), mesh_mapper=ttnn.ShardTensorToMesh(mesh, 0))
    with pytest.raises(cl.ArgumentError, match="different meshes"):
        ttnn.add(ttnn.ones((2, 2)), ttnn.ones((2, 2), device=mesh))


def test_a_split_follows_its_axis():
    mesh, whole = ttnn.open_mesh_device(ttnn.MeshShape(2, 2)), torch.randn(1, 4, 6)

    def split(tensor, *dims):
        return ttnn.from_torch(tensor, mesh_mapper=ttnn.ShardTensor2dMesh(mesh, (2, 2), dims))

    rows, columns = split(whole, 1, None), split(whole[0].T, None, 1)
    assert torch.equal(ttnn.to_torch(ttnn.squeeze(rows, 0)), whole[0])
    assert torch.equal(ttnn.to_torch(ttnn.reshape(rows, (2, 3, 2))), whole.reshape(4, 3, 2))
    torch.testing.assert_close(ttnn.to_torch(rows @ columns), whole @ whole[0].T)
    out = ttnn.zeros((2, 2), device=mesh)
    out.shards[3] += 1
    with pytest.raises(cl.ArgumentError, match="the devices hold different values"):
        ttnn.to_torch(out)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ttnn.matmul(x, x),
        lambda x: ttnn.reshape(x, (5,)),
        lambda x: ttnn.all_gather(x, 7),
        lambda x: ttnn.to_torch([x]),
        lambda x: ttnn.from_torch(torch.ones(2), layout="tile"),
        lambda x: x[0, 0],
    ],
)
def test_a_bad_host_call_names_its_line(call):
    with pytest.raises(cl.ArgumentError, match=r"test_ttl.py:\d+"):
        call(ttnn.ones((2, 3)))


def test_work_is_split_evenly():
    used, _, more, fewer, larger, smaller = ttnn.split_work_to_cores(ttnn.CoreCoord(3, 2), 20, row_wise=True)
    assert (used, larger, smaller, fewer.num_cores()) == (6, 4, 3, 4)
    assert [part.start for part in more.ranges()] == [(0, 0), (1, 0)]
