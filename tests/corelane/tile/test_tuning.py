"""The profiler, the tolerant comparison, and the autotuner."""

import time

import pytest
import torch

import corelane as cl
import corelane.tile as T
from corelane.compat.tilelang.autotuner import AutoTuner, autotune, set_autotune_inputs


def doubling(n, block=8, threads=128, wrong=0):
    @T.prim_func
    def double(a: T.Tensor((n,)), out: T.Tensor((n,))):
        with T.Kernel(T.ceildiv(n, block), threads=threads) as bx:
            for i in T.Parallel(block):
                at = bx * block + i
                out[at] = T.if_then_else(at < wrong, 99, 2 * a[at])

    return double


JITTED = T.jit(doubling, out_idx=-1, target="interpreter")


def test_the_profiler_compares_with_a_reference():
    JITTED(200, 100).get_profiler(T.TensorSupplyType.Normal).assert_allclose(lambda a: 2 * a, max_mismatched_ratio=0)
    profiler = JITTED(200, 100, wrong=2).get_profiler()
    profiler.assert_allclose(lambda a: 2 * a)  # 1% may be wrong unless the caller says otherwise
    with pytest.raises(AssertionError, match=r"2 of 200 elements differ.*at \(0,\)"):
        profiler.assert_allclose(lambda a: 2 * a, max_mismatched_ratio=0)
    with pytest.raises(AssertionError, match="shapes differ"):
        profiler.assert_allclose(lambda a: 2 * a[None])


def test_the_profiler_needs_values_for_dynamic_sizes():
    profiler = JITTED(T.dynamic("n")).get_profiler()
    with pytest.raises(cl.ArgumentError, match="no fixed shape"):
        profiler.do_bench()
    assert profiler.do_bench(warmup=0, rep=0, dynamic_symbolic_constraints={"n": 8}) > 0


def test_do_bench_gives_milliseconds(monkeypatch):
    clock = [0.0]

    def three_milliseconds():
        clock[0] += 0.003

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    assert T.profiler.do_bench(three_milliseconds) == pytest.approx(3)
    assert T.profiler.do_bench(three_milliseconds, quantiles=[0.2, 0.8]) == pytest.approx([3, 3])


def test_a_lazy_function_is_tuned_on_random_inputs():
    configs = [{"block": 0}, {"block": 32}, {"block": 32, "threads": 64}, {"block": 64, "wrong": 9}]
    tuned = T.autotune(configs=configs, ref_prog=lambda a: 2 * a, warmup=0, rep=0)(JITTED)
    with pytest.warns(cl.KernelWarning, match="disagree with the reference.*9 of the 64"):
        best = tuned(64)
    assert best.config == {"block": 32} and best.latency > 0 and best.ref_latency > 0
    assert [trial.outcome[:5] for trial in tuned.tune(64).trials] == ["faile", "timed", "repea", "wrong"]
    assert tuned(64) is best and tuned(64, 8, 128, 0) is JITTED(64)
    with pytest.raises(cl.CompileError, match="none of the 1 configs"):
        T.autotune(configs=configs[3:], ref_prog=lambda a: 2 * a)(JITTED)(64)


def test_the_chained_tuner_uses_the_inputs_that_it_is_given():
    seen = []
    tuner = AutoTuner.from_kernel(lambda block: doubling(T.dynamic("n"), block), [{"block": 4}, {"block": 8}])
    tuner.set_compile_args(out_idx=[1], target="interpreter").set_profile_args(
        ref_prog=lambda a: seen.append(a) or 2 * a
    )
    with set_autotune_inputs(torch.arange(9.0)):
        result = tuner.run(warmup=0, rep=0)
    assert result.config["block"] in (4, 8) and result.kernel(torch.ones(3)).tolist() == [2] * 3
    assert {tuple(a.tolist()) for a in seen} == {tuple(range(9))}


def test_tilelangs_own_keywords():
    configs = [{"block": 8, "pass_configs": {}}, {"block": 16, "wrong": 1}]
    common = {"configs": configs, "warmup": 0, "rep": 0, "timeout": 9, "max_mismatched_ratio": 0.1}
    seen = []
    tuned = autotune(**common, supply_prog=lambda kinds: [torch.ones(16)], ref_prog=lambda a: seen.append(a) or 2 * a)
    assert [trial.outcome for trial in tuned(JITTED).tune(16).trials] == ["timed"] * 2 and seen[0].tolist() == [1] * 16
    tuned = autotune(**common, do_not_specialize=["n"], supply_type=T.TensorSupplyType.One)(JITTED)
    assert tuned.tune(16) is tuned.tune(32)
    with pytest.raises(cl.ArgumentError, match="no keyword `kep`"):
        autotune(configs=configs, kep=3)


def test_tuning_an_eager_function_changes_its_arguments_once():
    @T.autotune(configs=[{"block": 4}, {"block": 8}], warmup=0, rep=0)
    @T.jit(target="interpreter")
    def increment(a, block, step: T.float32 = 1):
        a: T.Tensor((8,))
        with T.Kernel(8 // block) as bx:
            for i in T.Parallel(block):
                a[bx * block + i] += step

    a = torch.zeros(8)
    increment(a)
    assert a.tolist() == [1] * 8
