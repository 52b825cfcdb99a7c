"""Calling tile programs: both styles, sizes, outputs, caches, and arguments that do not fit."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import corelane as cl
import corelane.tile as T
from corelane.dataflow.checker import proof
from corelane.runtime.driver import verdicts
from corelane.runtime.driver.session import PROCESS, Settings

FACTOR = 2.0


@pytest.fixture
def compiled(monkeypatch):
    """The distinct kernels that have been launched."""
    seen = set()
    monkeypatch.setattr(PROCESS, "observers", [lambda launch: seen.add(launch.compiled)])
    return seen


def scaling(m, n, strides=None):
    @T.prim_func
    def scale(a: T.Tensor((m, n), "float", strides=strides), by: T.float32, out: T.Tensor[[m, n], T.float32]):
        with T.Kernel(m) as row:
            for j in T.Parallel(n):
                out[row, j] = a[row, j] * by * FACTOR

    return scale


def eager_scaling(a, offset=0, bias=None):
    m, half = T.dynamic("m"), T.const("half")
    a: T.Tensor((m, 2 * half))
    if bias is not None:
        bias: T.Tensor((half,))
    out = T.empty(m, half, dtype=T.float32)
    with T.Kernel(m) as row:
        for j in T.Parallel(half):
            out[row, j] = a[row, 2 * j] * FACTOR + offset + (0 if bias is None else bias[j])
    return out


M, N, S, U = T.dynamic("m, n, s, u")


def transposing(a: T.StridedTensor((M, N), (S, U)), out: T.Tensor((N, M))):
    with T.Kernel(1):
        for i, j in T.grid(M, N):
            out[j, i] = a[i, j]


def grid(m, n):
    return np.arange(m * n, dtype=np.float32).reshape(m, n)


@pytest.mark.parametrize("name", ["gemm", "attention", "rms_norm"])
def test_the_examples(name, target, monkeypatch, capsys):
    monkeypatch.setattr(PROCESS, "defaults", Settings(target))
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / f"tile_{name}.py"), run_name="__main__")
    assert "Passed" in capsys.readouterr().out


def test_a_dynamic_size_compiles_once(compiled):
    lazy, eager = T.jit(scaling, out_idx=-1), T.jit(eager_scaling)
    for m, n in ((3, 300), (1, 1), (0, 5), (70, 129)):
        np.testing.assert_array_equal(lazy(*T.dynamic("m, n"))(grid(m, n), 3), grid(m, n) * 6)
        np.testing.assert_array_equal(eager(grid(m, 8)), grid(m, 8)[:, ::2] * 2)
    assert len(compiled) == 2


def test_constants_and_globals_are_in_the_cache_key(compiled, monkeypatch):
    lazy = T.jit(scaling, out_idx=[2], target="interpreter")
    eager, a = T.jit(eager_scaling, target="interpreter"), grid(2, 4)
    assert lazy(2, 4) is lazy(m=2, n=4) is not lazy(2, 3)
    assert eager(a)[1].tolist() == eager(a, 0)[1].tolist() == [8, 12] and len(compiled) == 1
    assert eager(a, offset=1)[1].tolist() == [9, 13] and eager(a, offset=2)[1].tolist() == [10, 14]
    assert eager(a, bias=a[0, :2])[1].tolist() == [8, 13] and eager(grid(2, 2))[1].tolist() == [4]
    monkeypatch.setitem(globals(), "FACTOR", 10.0)
    assert eager(a)[1].tolist() == [40, 60] and lazy(2, 4)(a, 1)[0].tolist() == [0, 10, 20, 30]


def test_an_eager_function_compiles_from_sizes_alone():
    eager = T.jit(eager_scaling)
    assert eager.compile(half=2, offset=1)(grid(1, 4)).tolist() == [[1, 5]]
    assert "tensor a: float32(m, 4)" in str(eager.get_tir(half=2))
    assert eager.par_compile([(T.Tensor((7, 6)),)])[0](grid(1, 6)).tolist() == [[0, 4, 8]]
    assert "@cl.kernel" in eager.get_kernel_source(half=2)
    with pytest.raises(cl.ArgumentError, match="constant `half`"):
        eager.compile(offset=1)
    with pytest.raises(cl.ArgumentError, match="`a` must be a NumPy, torch or DLPack tensor, not a list"):
        eager([[1.0, 2.0]])
    with pytest.raises(cl.ArgumentError, match="named `ofset`"):
        eager(grid(1, 4), ofset=1)


def test_outputs_come_from_the_inputs_library():
    kernel = T.compile(scaling(2, 3), out_idx=[-1])
    assert isinstance(kernel(grid(2, 3), 1), np.ndarray)
    assert kernel(torch.ones(2, 3, requires_grad=True), by=4).tolist() == [[8] * 3] * 2


def test_a_repeated_call_notices_every_change():
    kernel = T.compile(T.prim_func(transposing), out_idx=1, target="interpreter")
    eager, a = T.jit(eager_scaling, target="interpreter"), torch.arange(16.0).view(4, 4)
    for _ in range(2):
        for x in (a, a, a.t(), a[:2], a[:, :2]):
            assert torch.equal(kernel(x), x.t())
        for offset in (1, 1, 2, 2.5):
            assert torch.equal(eager(a, offset=offset), a[:, ::2] * 2 + offset)
        assert torch.equal(eager(a[:3], offset=2.5), a[:3, ::2] * 2 + 2.5)
    for call in (lambda: kernel(a[:, :2].double()), lambda: eager(a[:3].t(), offset=2.5), lambda: eager(a[:3], of=2.5)):
        with pytest.raises(cl.ArgumentError):
            call()


def test_strides_are_checked_or_dynamic():
    wide = grid(4, 12)
    with pytest.raises(cl.ArgumentError, match=r"strides \(3, 1\), not \(12, 1\)"):
        T.compile(scaling(4, 3), out_idx=2)(wide[:, :3], 1)
    strided = T.compile(scaling(*T.dynamic("m, n"), T.dynamic("s, t")), out_idx=2)
    for view in (wide[:, :3], wide.T, wide[::2, 1::3], wide[:1, ::-1]):
        np.testing.assert_array_equal(strided(view, 1), view * 2)


def test_sizes_are_solved_for_and_may_come_from_scalars():
    n = T.dynamic("n")

    @T.jit(target="interpreter")
    def tail(a: T.Tensor((3 * n + 1,)), count: T.int32):
        out = T.empty((count + n,))
        with T.Kernel(1):
            for i in T.serial(count + n):
                out[i] = a[i] + n
        return out

    assert tail(np.zeros(7, np.float32), 1).tolist() == [2] * 3
    assert tail(np.zeros(7, np.float32), 3).tolist() == [2] * 5
    with pytest.raises(cl.ArgumentError, match=r"shape \(\(3 \* n\) \+ 1\), not \(8,\)"):
        tail(np.zeros(8, np.float32), 1)
    with pytest.raises(cl.ArgumentError, match="the shape"):
        tail(np.zeros(7, np.float32), -5)


@pytest.mark.filterwarnings("ignore:.*written only in part")
def test_arguments_that_share_memory_are_read_in_order():
    @T.jit
    def shift(source: T.Tensor((8, 16)), destination: T.Tensor((8, 16))):
        with T.Kernel(1):
            row = T.alloc_shared((16,), T.float32)
            for k in T.Pipelined(7, num_stages=4):
                T.copy(source[k, :], row)
                T.copy(row, destination[k + 1, :])

    a, b = grid(8, 16), grid(8, 16)
    shift(a, b)
    np.testing.assert_array_equal(b[1:], a[:-1])
    shift(a, a)
    np.testing.assert_array_equal(a, np.tile(a[0], (8, 1)))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((grid(2, 3).astype(np.float64), 1, grid(2, 3)), "`a` must be float32, not float64"),
        ((grid(2, 4), 1, grid(2, 3)), r"`a` must have shape \(m, 3\), not \(2, 4\)"),
        ((grid(2, 3)[0], 1, grid(2, 3)), r"`a` must have shape \(m, 3\), not \(3,\)"),
        ((grid(2, 3), 1, grid(5, 3)), r"`out` must have shape \(m, 3\), not \(5, 3\); `a` makes m 2"),
        (([1, 2, 3], 1, grid(2, 3)), "`a`: a list is not"),
        ((grid(2, 3), "two", grid(2, 3)), "`by` must be a number"),
        ((grid(2, 3), 1), r"takes 3 arguments \(a, by, out\), and got 2"),
    ],
)
def test_a_bad_argument_is_a_value_error_at_the_call(arguments, message):
    kernel = T.compile(scaling(T.dynamic("m"), 3), target="interpreter")
    with pytest.raises(ValueError, match=message) as caught:
        kernel(*arguments)
    assert "kernel(*arguments)" in str(caught.value)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"out_idx": 3}, "out_idx 3"), ({"out_idx": [1]}, "not a tensor"), ({"taget": "host"}, "no setting `taget`")],
)
def test_a_bad_setting_is_refused(settings, message):
    with pytest.raises(cl.ArgumentError, match=message):
        T.compile(scaling(2, 3), **settings)


@pytest.mark.filterwarnings("error")
def test_the_default_check_is_brief_and_quiet(monkeypatch):
    budgets, check = [], proof.check
    monkeypatch.setattr(proof, "check", lambda *args, **more: budgets.append(args[3]) or check(*args, **more))
    kernel = T.compile(scaling(T.dynamic("m"), 17), out_idx=2)
    for m in (50_000, 1, 2, 3, 4):
        np.testing.assert_array_equal(kernel(grid(m, 17), 1), grid(m, 17) * 2)
    assert len(budgets) <= 2 and max(budgets) < verdicts.BUDGET


def test_a_derived_program_is_proved():
    assert cl.check(T.jit(eager_scaling), grid(5, 8)).status == "proved"
