"""TT-Lang as its compiler has taken it: older spellings, accumulation, nodes' numbers, and the body without threads."""

import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from ttl_harness import adapted

import corelane as cl
from corelane.compat import ttl, ttnn
from corelane.compat.ttl.ttl_api import pykernel_gen


def run(operation, *inputs, shape=None, target="interpreter"):
    out = ttnn.from_torch(torch.full(shape or inputs[0].shape, torch.nan))
    with adapted(target):
        operation(*map(ttnn.from_torch, inputs), out)
    return ttnn.to_torch(out)


def values(rows, columns):
    return torch.randint(-4, 5, (32 * rows, 32 * columns), generator=torch.Generator().manual_seed(rows)).float()


def test_februarys_spellings():
    @ttl.kernel(grid=lambda a, out: (a.shape[1] // 32, 1), options="--no-ttl-maximize-dst")
    def centred(a, out):
        rows, done = (ttl.make_circular_buffer_like(a, shape=(1, 1), buffer_factor=1) for _ in range(2))

        @ttl.compute()
        def compute():
            x, y = rows.wait(), done.reserve()
            mean = ttl.math.reduce_sum(x, ttl.math.fill(x, 1 / 32), dims=[1])
            y.store(ttl.transpose(ttl.sub(x, ttl.math.broadcast(mean, y, dims=[1]))), acc=True)
            y.store(ttl.math.broadcast(x if x != y else y, dims=[0]), acc=True)
            rows.pop()
            done.push()

        @ttl.datamovement()
        def move():
            x, _ = ttl.core(dims=2)
            ttl.copy(a[0, x], rows.reserve()).wait()
            rows.push()
            ttl.copy(done.wait(), out[0, x]).wait()
            done.pop()

        return ttl.Program(compute, move)(a, out)

    a = values(1, 2)
    wanted = torch.cat([(x - x.mean(1, keepdim=True)).T + x[0] for x in a.split(32, 1)], 1)
    assert torch.equal(run(centred, a), wanted) and ttl.grid_size(dims=2) == (2, 1)


def test_the_spellings_since_july():
    @ttl.operation(grid=(2, 1), math_fidelity="HiFi4")
    def gathered(a, rows, out):
        x, _ = ttl.node(dims=2)  # outside the threads
        table, loaded, done = (ttl.make_dfb("float32", (1, 1), tile=(32, 32)) for _ in range(3))

        @ttl.datamovement(kernel=ttl.Kernel(ttl.KernelKind.DATA_MOVEMENT))
        def move():
            ttl.copy(rows, table.reserve())
            ttl.copy(a[ttl.read_index(table.wait(), 0, x), 0], loaded.reserve())
            ttl.copy(done.wait(), out[x, 0])

        @ttl.compute()
        def compute():
            block, result = loaded.wait(), done.reserve()
            powers = ttl.power(ttl.transpose(block, result), 2)
            result.store(ttl.where(block, ttl.exp(block, approx=True, scale=0.5), powers))
            result.push(kernel=ttl.KernelKind.COMPUTE)

    a, rows = values(3, 1), torch.zeros(32, 32)
    rows[0, :2] = torch.tensor([2.75, 1.0])
    wanted = torch.cat([torch.where(x != 0, (x / 2).exp(), x.T**2) for x in (a[64:], a[32:64])])
    torch.testing.assert_close(run(gathered, a, rows, shape=(64, 32)), wanted)


@pytest.mark.parametrize("start", ["nothing", "store", "sometimes"])
def test_the_first_sum_into_a_reserved_block_overwrites_it(start):
    @pykernel_gen(grid=(1, 1))
    def products(a, out):
        ins, outs = (ttl.make_dataflow_buffer_like(a, (1, 1), 1) for _ in range(2))

        @ttl.compute()
        def compute():
            for i in range(3):
                total = outs.reserve()
                if start == "store" or (start == "sometimes" and i == 1):
                    total.store(ttl.block.fill(5, shape=(1, 1)))
                for _ in range(2):
                    x = ins.wait()
                    total += ttl.matmul(x, x, transpose_rhs=True)

        @ttl.datamovement()
        def move():
            for i in range(3):
                for k in range(2):
                    ttl.copy(a[i, k], ins.reserve())
                ttl.copy(outs.wait(), out[i, 0])

    a, starts = values(3, 2), {"nothing": (0, 0, 0), "store": (5, 5, 5), "sometimes": (0, 5, 0)}[start]
    wanted = torch.cat([x @ x.T + first for x, first in zip(a.split(32), starts, strict=True)])
    assert torch.equal(run(products, a, shape=(96, 32)), wanted)


@pytest.mark.parametrize(
    ("source", "first", "stop"), [(0, 1, 9), (8, 1, 8), (0, 4, 5), (4, 2, 8), (7, 3, 6), (1, 0, 2)]
)
def test_a_pipe_may_name_nodes_by_number(source, first, stop):
    @ttl.operation(grid=(3, 3))
    def spread(a, out):
        ring = ttl.make_dataflow_buffer_like(a, (1, 1))
        net = ttl.PipeNet([ttl.Pipe((source,), (slice(first, stop),))])

        @ttl.datamovement()
        def move():
            with ring.reserve() as block:
                net.if_src(lambda pipe: (ttl.copy(a[0, 0], block).wait(), ttl.copy(block, pipe).wait()))
                net.if_dst(lambda pipe: ttl.copy(pipe, block).wait())
            ttl.copy(ring.wait(), out[0, ttl.node(dims=1)])

    found = run(spread, torch.ones(32, 32), shape=(32, 288))[0, ::32] == 1
    assert found.tolist() == [n == source or first <= n < stop for n in range(9)]


def test_a_name_that_a_loop_only_reuses_keeps_no_block():
    @ttl.operation(grid=(1, 1))
    def total(a, out):
        ins, sums, done = (ttl.make_dataflow_buffer_like(a, (1, 1)) for _ in range(3))

        @ttl.compute()
        def compute():
            block = sums.reserve()
            block.store(ins.wait())
            for _ in range(2):
                old = sums.wait()
                block = sums.reserve()
                block.store(old + ins.wait())
            done.reserve().store(sums.wait())

        @ttl.datamovement()
        def move():
            for i in range(3):
                with ins.reserve() as block:
                    ttl.copy(a[i, 0], block).wait()
                    block.push()  # and not again at the end of the `with`
            ttl.copy(done.wait(), out[0, 0])

    a = values(3, 1)
    assert torch.equal(run(total, a, shape=(32, 32)), sum(a.split(32)))


@ttl.operation()
def doubled(source: ttl.DFB, result: ttl.DFB):
    kept = ttl.make_dfb("bf16", shape=(1, 1))
    kept.reserve().store(source.wait())
    x = kept.wait()
    result.reserve().store(ttl.add(x, x))


@pytest.mark.parametrize("target", ["interpreter", pytest.param("host", marks=pytest.mark.slow)])
def test_a_body_without_threads_is_split_into_them(target):
    @ttl.operation(grid=(3, 1))
    def rotated(a, out):
        x, _ = ttl.node(dims=2)
        mine, theirs, done = (ttl.make_dataflow_buffer_like(a, (1, 1), 1) for _ in range(3))
        net = ttl.PipeNet([ttl.Pipe((n, 0), ((n + 1) % 3, 0)) for n in range(3)])
        for row in range(4):
            if row == 2:
                continue
            ttl.copy(a[row, x], mine.reserve())
            net.if_src(lambda pipe: ttl.copy(mine.wait(), pipe))
            net.if_dst(lambda pipe: ttl.copy(pipe, theirs.reserve()))
            doubled(theirs, done)
            ttl.copy(done.wait(), out[row, x]).wait()

    a = values(4, 3)
    wanted = 2 * a.roll(32, 1)
    wanted[64:96] = torch.nan
    torch.testing.assert_close(run(rotated, a, target=target), wanted, equal_nan=True, rtol=0, atol=0)


def mixed(a, out):
    block = ttl.make_dataflow_buffer_like(a, (1, 1)).reserve()
    ttl.copy(a[0, 0], block)
    block.store(block + 1)


def steered_by_another_thread(a, out):
    first, second = (ttl.make_dataflow_buffer_like(a, (1, 1)) for _ in range(2))
    block = first.reserve()
    ttl.copy(a[0, 0], block)
    if ttl.raw_element_read(block, 0, 0) > 0:
        second.reserve().store(ttl.block.fill(1, (1, 1)))


@pytest.mark.parametrize(("body", "words"), [(mixed, "no one thread"), (steered_by_another_thread, "than one thread")])
def test_work_that_no_thread_can_do_is_refused(body, words):
    with pytest.raises(cl.CompileError, match=rf"test_ttl_versions.py:\d+: .*{words}"):
        run(ttl.operation(grid=(1, 1))(body), values(1, 1))


@pytest.mark.parametrize("dims", [[0], [1], [0, 1]])
def test_an_older_broadcast_over_several_tiles_stays_within_each(dims):
    @ttl.kernel(grid=(1, 1))
    def spread(a, out):
        loaded, done = ttl.make_dfb("float32", (1, 2)), ttl.make_dfb("float32", (1, 2))
        ttl.copy(a, loaded.reserve())
        with done.reserve() as result:
            result.store(ttl.math.broadcast(loaded.wait(), result, dims=dims))
        ttl.copy(done.wait(), out)

    wanted = a = values(1, 2)
    for dim in dims:
        wanted = wanted.index_select(dim, torch.arange(a.shape[dim]) // 32 * 32)
    assert torch.equal(run(spread, a), wanted)


@pytest.mark.parametrize(
    ("shape", "result", "dims", "axis"),
    [((1, 1), (1, 1), [0], 1), ((1, 1), (1, 1), [-2], 0), ((2, 2), (2, 1), [0], 1), ((2, 2), (1, 2), [0], 0)],
)
def test_a_reduction_that_is_given_its_output_counts_as_february_did(shape, result, dims, axis):
    @ttl.kernel(grid=(1, 1))
    def totals(a, out):
        loaded, done = ttl.make_dfb("float32", shape), ttl.make_dfb("float32", result)
        ttl.copy(a, loaded.reserve())
        with done.reserve() as block:
            block.store(ttl.math.reduce_sum(loaded.wait(), ttl.block.fill(2, (1, 1)), block, dims=dims))
        ttl.copy(done.wait(), out)

    a, is_in_doubt = values(*shape), shape == result and dims == [0]
    with pytest.warns(Warning, match="reduces each row") if is_in_doubt else nullcontext():
        found = run(totals, a, shape=(32 * result[0], 32 * result[1]))
    assert torch.equal(found.select(axis, 0), 2 * a.sum(axis))


def copier(source):
    @ttl.operation(grid=(2, 3))
    def operation(a, out):
        ring, (x, y) = ttl.make_dataflow_buffer_like(a, (1, 1)), ttl.node(dims=2)
        ttl.copy(a[source(y), x], ring.reserve())
        ttl.copy(ring.wait(), out[0, x])

    return operation


def test_nodes_that_cannot_tell_themselves_apart_write_once():
    a = values(3, 2)
    assert torch.equal(run(copier(lambda y: 1), a, shape=(32, 64)), a[32:64])


@pytest.mark.parametrize("target", [pytest.param("interpreter", marks=pytest.mark.slow), "host"])
def test_other_writes_to_one_tile_are_compared_on_every_call(target):
    operation, row = copier(lambda y: y), values(1, 2)
    row[3, 4] = torch.nan
    with pytest.warns(Warning, match="equal values to one tile"):
        found = run(operation, row.repeat(3, 1), shape=(20, 50), target=target)
    torch.testing.assert_close(found, row[:20, :50], rtol=0, atol=0, equal_nan=True)
    a, out = row.repeat(3, 1), ttnn.zeros((20, 50), ttnn.float32)
    a[32 + 25, 7] += 1  # which lands in the padding
    run(operation, a, shape=(20, 50), target=target)
    a[32 + 19, 49] += 1
    with adapted(target), pytest.raises(cl.RaceError, match="race on `out`"):
        operation(ttnn.from_torch(a), out)
    assert not ttnn.to_torch(out).any()


def test_equal_writes_excuse_no_race_with_a_read():
    operation, a = copier(lambda y: y), ttnn.ones((96, 64), ttnn.float32)
    with adapted("interpreter"), pytest.raises(cl.RaceError):
        operation(a, a)


def test_lone_coordinates_stay_in_the_first_row_unless_the_program_counts_nodes():
    def passing(place):
        @ttl.operation(grid=(2, 2))
        def operation(a, out):
            sent, received = (ttl.make_dataflow_buffer_like(a, (1, 1)) for _ in range(2))
            net = ttl.PipeNet([ttl.Pipe((0,), (1,))])
            if net.is_src():
                ttl.copy(a[0, 0], sent.reserve())
                net.if_src(lambda pipe: ttl.copy(sent.wait(), pipe))
            if net.is_dst():
                net.if_dst(callback=lambda pipe: ttl.copy(pipe, received.reserve()))
                ttl.copy(received.wait(), out[place()])

        return ~run(operation, values(1, 1), shape=(64, 64))[::32, ::32].isnan()

    with pytest.warns(Warning, match="lone coordinate"):
        assert passing(lambda: ttl.node(dims=2)).tolist() == [[False, False], [True, False]]
    assert passing(lambda: divmod(ttl.node(dims=1), 2)).tolist() == [[False, True], [False, False]]


def test_layers_agree_with_torch():
    x, w, functional = values(1, 2), values(2, 2), torch.nn.functional
    (t, u), ids = map(ttnn.from_torch, (x, w)), torch.tensor([[3, 0, 3]], dtype=torch.int32)
    heads, into = x.view(1, 2, 32, 32) / 4, ttnn.zeros((32, 64), ttnn.float32)
    pair = ttnn.open_mesh_device((1, 2))
    ttnn.addcmul(t, t, t, value=2, output_tensor=into)
    pairs = [
        (into, x + 2 * x * x),
        (ttnn.linear(t, u, bias=t), x @ w + x),
        (ttnn.layer_norm(t, weight=t, epsilon=1e-5), functional.layer_norm(x, (64,)) * x[0]),
        (ttnn.linear(t, u, bias=t, activation="relu"), (x @ w + x).relu()),
        (ttnn.matmul(t, u, activation="silu"), functional.silu(x @ w)),
        (ttnn.mul(t, t, input_tensor_a_activations=[ttnn.UnaryOpType.SILU]), functional.silu(x) * x),
        (ttnn.where(t, ttnn.pow(t, 2), 7), x * x + 7 * (x == 0)),
        (ttnn.get_device_tensors(ttnn.from_torch(w, mesh_mapper=ttnn.ShardTensorToMesh(pair, 0)))[1], w[32:]),
        (ttnn.rms_norm(t), x / x.square().mean(1, True).sqrt()),
        (ttnn.embedding(ttnn.from_torch(ids), u), w[ids]),
        (ttnn.gather(t, dim=1, index=ttnn.sort(t)[1]), x.sort().values),
        (ttnn.topk(t, k=3)[0], x.sort(descending=True).values[:, :3]),
        (ttnn.lt(ttnn.clamp(t, min=-1, max=1), t), (x > 1).float()),
        (
            ttnn.transformer.scaled_dot_product_attention(*[ttnn.from_torch(heads)] * 3),
            (heads @ heads.mT / 32**0.5 + torch.ones(32, 32).tril().log()).softmax(-1) @ heads,
        ),
    ]
    for found, wanted in pairs:
        torch.testing.assert_close(ttnn.to_torch(found), wanted)


def test_host_calls_agree_with_torch():
    x = values(1, 2)
    t = ttnn.as_tensor(x, dtype=ttnn.DataType.FLOAT32, layout=ttnn.TILE_LAYOUT)
    pairs = [
        (ttnn.slice(t, [1, 2], [9, 60], [1, 2]), x[1:9, 2:60:2]),
        (ttnn.pad(t, [(0, 3), (0, 1)], value=7), torch.nn.functional.pad(x, (0, 1, 0, 3), value=7)),
        (ttnn.repeat_interleave(t, repeats=2, dim=-2), x.repeat_interleave(2, 0)),
        (ttnn.typecast(ttnn.neg(t), dtype=ttnn.bfloat16), -x.bfloat16()),
        (ttnn.matmul(t, t, transpose_b=True, compute_kernel_config=None), x @ x.T),
        (ttnn.concat([ttnn.max(t, dim=1, keepdim=True), t], 1), torch.cat([x.amax(1, True), x], 1)),
        (ttnn.copy(ttnn.transpose(t, 0, 1), ttnn.full((64, 32), 1, ttnn.float32)), x.T),
        (ttnn.sum(t), x.sum()),
    ]
    for found, wanted in pairs:
        torch.testing.assert_close(ttnn.to_torch(found), wanted, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (
            lambda: ttl.make_dataflow_buffer,
            "no `ttl.make_dataflow_buffer`(.|\n)*nearest is `ttl.make_dataflow_buffer_like`",
        ),
        (lambda: ttl.math.reduce_min, "nearest is `ttl.math.reduce_max`"),
        (lambda: ttl.operation(gird=(1, 1)), "`ttl.operation`: .*'gird'(.|\n)*takes \\(grid, "),
        (lambda: ttnn.ShardSpec(0, 0, orientation=0), "`ttnn.ShardSpec`: .*'orientation'(.|\n)*takes \\(grid, "),
        (lambda: ttnn.CoreCoord(0, 0).z, "no `ttnn.CoreCoord.z`"),
        (lambda: ttl.Pipe(0, to=1), "`ttl.Pipe`: .*'to'(.|\n)*takes \\(src, dst"),
        (lambda: ttl.wait_any, "no `ttl.wait_any`(.|\n)*each copy in turn"),
        (lambda: ttl.make_dfb("bf16", (1, 1), tile=(16, 32)), "only tiles of"),
        (lambda: ttl.operation(mixed)(1), "needs its parentheses"),
        (lambda: run(ttl.operation()(lambda a, out: a.padded), values(1, 1)), "nearest is `.*padded_shape`"),
        (lambda: run(ttl.operation()(lambda a, out: ttl.DFB(a, 1).wait().stor), values(1, 1)), "nearest is `store`"),
        (lambda: ttnn.BufferType.L1_SMALL, "no `BufferType.L1_SMALL`(.|\n)*has DRAM, L1"),
        (lambda: ttnn.sum(ttnn.zeros((1,)), dims=0), "`ttnn.sum` takes no `dims`"),
        (lambda: ttnn.zeros((1,)).to_torch(padded=True), "`ttnn.Tensor.to_torch`: .*'padded'"),
        (lambda: ttnn.generic_op, "none for Metalium's"),
        (lambda: ttnn.from_torch(torch.ones(1), pad_values=0), "`ttnn.from_torch`: .*'pad_values'"),
        (lambda: ttnn.zeros((1,)).padded_shapes, "nearest is `ttnn.Tensor.padded_shape`"),
    ],
)
def test_what_is_missing_is_named_with_its_line_and_its_nearest(use, words):
    with pytest.raises(cl.CompileError, match=words) as caught:
        use()
    assert caught.value.span.file == __file__


FROM_THE_SIMULATOR = """
from sim import ttl, ttnn
from sim.testing import assert_pcc
from ttlang.kernels.sizes import SHAPE
from ttlang.ttl_api import dma

@ttl.kernel(grid=(1, 1))
def move(a, out):
    ring = ttl.make_circular_buffer_like(a, (1, 1))
    ttl.copy(a, ring.reserve())
    ttl.copy(ring.wait(), out)

a, out = ttnn.rand(SHAPE), ttnn.zeros(SHAPE)
move(a, out)
assert_pcc(a, out)
print("copied")
assert_pcc(a, 2 * out)
"""


@pytest.mark.slow
def test_sim_and_ttlang_leave_a_script_its_own_modules(tmp_path):
    def ending():
        command = [sys.executable, "-m", "corelane", "run", str(tmp_path / "script.py")]
        result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
        return result.stdout, result.stderr

    (tmp_path / "ttlang" / "kernels").mkdir(parents=True)
    (tmp_path / "ttlang" / "kernels" / "sizes.py").write_text("SHAPE = 32, 32")
    (tmp_path / "script.py").write_text(FROM_THE_SIMULATOR)
    printed, error = ending()
    assert printed == "copied\n" and "AssertionError" in error
    (tmp_path / "sim.py").write_text("raise SystemExit('its own')")
    assert "its own" in ending()[1]
