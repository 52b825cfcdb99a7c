"""The autotuner: what it tries, what it rejects, and what it remembers."""

import numpy as np
import pytest

import corelane as cl
import corelane.tile as T
from corelane.inspection.checking import first_launch
from corelane.runtime.driver.session import PROCESS
from corelane.tuning import stopwatch


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """The kernels that were timed. Each is a little faster than the one before."""
    seen = []

    def clock(function, *args, **kwargs):
        seen.append(first_launch(function).compiled)
        return 100 - len(seen)

    monkeypatch.setattr(stopwatch, "do_bench", clock)
    monkeypatch.setenv("CORELANE_CACHE_DIR", str(tmp_path))
    return seen


@cl.kernel(grid=(1, 1), target="interpreter")
def doubling(a, out, block=8, depth=2, short=0):
    ring = cl.CircularBuffer((block,), a.dtype, depth=depth)
    mine = cl.distribute((a.shape[0] - short,), (block,))

    @cl.datamovement
    def read():
        for (i,) in mine:
            with ring.reserve() as slot:
                cl.copy(a.block(i), slot).wait()

    @cl.compute
    def double():
        for (i,) in mine:
            with ring.wait() as slot:
                for j in cl.parallel(block):
                    out[i * block + j] = 2 * slot[j]


@T.jit(target="interpreter")
def gemm(a, b, tile=16, stages=2):
    n = T.const("n")
    a: T.Tensor((n, n))
    b: T.Tensor((n, n))
    out = T.empty((n, n))
    with T.Kernel(n // tile, n // tile) as (bx, by):
        left, top = T.alloc_shared((tile, tile), T.float32), T.alloc_shared((tile, tile), T.float32)
        acc = T.alloc_fragment((tile, tile), T.float32)
        T.clear(acc)
        for k in T.Pipelined(n // tile, num_stages=stages):
            T.copy(a[by * tile, k * tile], left)
            T.copy(b[k * tile, bx * tile], top)
            T.gemm(left, top, acc)
        T.copy(acc, out[by * tile, bx * tile])
    return out


def test_the_fastest_config_wins_and_is_remembered(timed, monkeypatch):
    launches = []
    monkeypatch.setattr(PROCESS, "observers", [launches.append])
    configs = {"block": [8, 16], "grid": [(1, 1), (1, 2)]}
    a, out = np.arange(64, dtype=np.float32), np.zeros(64, np.float32)
    tuned = cl.autotune(configs=configs)(doubling)
    assert tuned.tune(a, out).config == {"block": 16, "grid": (1, 2)} and len(timed) == 4
    assert not out.any() and not launches
    tuned(a, out)
    assert out.tolist() == (2 * a).tolist() and launches[0].compiled.kernel.launches[0].grid == (1, 2)
    again = cl.autotune(configs=configs)(doubling).tune(a, out)
    assert (again.config, again.trials[0].outcome, len(timed)) == ({"block": 16, "grid": (1, 2)}, "remembered", 4)
    assert tuned.tune(a[:32], out[:32], block=4).config == {"grid": (1, 2)} and len(timed) == 6


@pytest.mark.filterwarnings("ignore:.*written only in part")
def test_a_config_that_skips_work_loses_even_if_the_output_was_right_already(timed):
    a = np.arange(64, dtype=np.float32)
    tuned = cl.autotune(configs=[{"short": 0}, {"short": 8}, {"depth": 10**7}])(doubling)
    with pytest.warns(cl.KernelWarning, match="1 configs of `doubling` disagree with the first"):
        choice = tuned.tune(a, 2 * a)
    assert choice.config == {"short": 0}
    assert choice.trials[1].outcome == "wrong: 8 of the 64 elements of result 0 differ"
    assert choice.trials[2].outcome.startswith("failed: CapacityError")


@cl.kernel(grid=(1, 1), target="interpreter")
def scaling(first, second, writes_first, factor=2):
    out, a = (first, second) if writes_first else (second, first)

    @cl.compute
    def scale():
        for i in range(a.shape[0]):
            out[i] = factor * a[i]


@pytest.mark.parametrize("writes_first", [True, False])
def test_a_tensor_that_is_passed_twice_is_changed_once_and_still_checked(writes_first):
    a = np.arange(1.0, 5.0)
    tuned = cl.autotune(configs={"factor": [2, 3]}, warmup=0, rep=0, cache=False)(scaling)
    with pytest.warns(cl.KernelWarning, match="disagree with the first"):
        tuned(a, a, writes_first)
    assert a.tolist() == [2, 4, 6, 8]


def test_the_timing_model_prunes(timed):
    a = np.arange(512, dtype=np.float32)
    tuned = cl.autotune(configs={"block": [1, 256, 2, 128]}, keep=2, ref_prog=lambda a, out: 2 * a)(doubling)
    trials = tuned.tune(a, np.zeros_like(a)).trials
    assert [trial.outcome for trial in trials] == ["pruned", "timed", "pruned", "timed"] and len(timed) == 2
    assert trials[0].predicted > trials[2].predicted > trials[3].predicted


def test_tiles_depths_and_mappings_of_a_tile_function(timed):
    a, b = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
    tuned = T.autotune(configs={"tile": [32, 16], "stages": [3]}, mappings=2)(gemm)
    np.testing.assert_allclose(tuned(a, b), a @ b, atol=1e-4)
    assert tuned.compile(a, b).config == {"tile": 16, "stages": 3, "mapping": {"candidate": 2}}
    assert len({compiled.text for compiled in timed}) == 3


def test_a_key_makes_one_choice_serve_many_sizes(timed):
    tuned = cl.autotune(configs={"block": [8, 16]}, key=lambda a, out: a.dtype)(doubling)
    for n in (32, 48):
        a, out = np.ones(n, np.float32), np.zeros(n, np.float32)
        tuned(a, out)
        assert (out == 2).all() and len(timed) == 2


def test_a_terminal_gets_a_progress_bar(timed, monkeypatch, capsys):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    cl.autotune(configs={"block": [8, 16]})(doubling).tune(np.ones(32, np.float32), np.ones(32, np.float32))
    assert "Timing doubling" in capsys.readouterr().err


def test_mistakes_are_named():
    a = np.ones(8, np.float32)
    with pytest.raises(cl.ArgumentError, match="sets `blok`"):
        cl.autotune(configs={"blok": [8]})(doubling)(a, a.copy())
    for configs, words in [({"block": 8}, "needs a list"), ([8, 16], "list of dicts"), ([], "no configs")]:
        with pytest.raises(cl.ArgumentError, match=words):
            cl.autotune(configs=configs)(doubling)(a, a.copy())
    with pytest.raises(cl.ArgumentError, match="only a tile function has `mappings`"):
        cl.autotune(mappings=2)(doubling)
    with pytest.raises(cl.ArgumentError, match="only a tile function has `compile`"):
        cl.autotune()(doubling).compile(a, a.copy())
    with pytest.raises(cl.CompileError, match="goes above"):
        cl.autotune()(len)
