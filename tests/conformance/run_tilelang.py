"""Runs 42 of TileLang's own tests and examples, unchanged, from a checkout of it.

    python tests/conformance/run_tilelang.py CHECKOUT [--target T] [--serial] [WORD ...]

Each file runs in its own process. Outputs start as NaN, no element may miss a file's tolerance (TileLang lets 1% miss),
a skipped test is a failure, and files that check nothing get a check here. One file's reference needs einops.
"""

import argparse
import multiprocessing
import os
import runpy
import sys
import tempfile
import time
import traceback
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from corelane import compat
from corelane.runtime.driver.session import PROCESS, Settings
from corelane.tile import kernels, profiler, testing
from corelane.tuning import stopwatch

LANGUAGE = "testing/python/language/test_tilelang_language_"
ISSUE = "testing/python/issue/test_tilelang_issue_"
KERNEL = "testing/python/kernel/test_tilelang_kernel_"
TIME_LIMIT = 600


@dataclass(frozen=True)
class Case:
    path: str
    drive: object = None  # is given the file's globals; without it, pytest runs the file
    select: str = ""  # pytest's -k
    note: str = ""


def fill_regions(m):
    x = torch.ones(256, dtype=torch.int64)
    m._fill_with_dynamic_region_kernel()(x)
    assert x.tolist() == [1] * 256
    m._fill_with_static_region_kernel()(x)
    assert x.tolist() == [0] * 128 + [1] * 128


def dynamic_extent(m):
    """The file only traces its kernel, which has no output. Catch the kernel, and see that it runs."""
    import tilelang

    traced, trace = [], m.T.prim_func
    m.T.prim_func = lambda function: traced.append(trace(function))
    m.test_issue_1237_dynamic_copy_extent_builds()
    x = torch.arange(100, dtype=torch.int32)
    tilelang.compile(traced[0])(x)
    assert x.tolist() == list(range(100))


def rms_norms(m):
    m.test_rms_norm(256, 1024, 1)
    x = torch.randn(100, 1024)
    torch.testing.assert_close(m.rms_norm_splitk(x, 4, 256), m.ref_program(x))


def layer_norm(m):
    x, gain, bias = (torch.randn(shape).bfloat16().requires_grad_() for shape in ((128, 1024), 1024, 1024))
    exact = [value.detach().float().requires_grad_() for value in (x, gain, bias)]
    found, wanted, slope = m.layer_norm(x, gain, bias), m.ref_program(*exact, 1e-5), torch.randn(128, 1024).bfloat16()
    found.backward(slope)
    wanted.backward(slope.float())
    for ours, theirs in zip((found, x.grad, gain.grad, bias.grad), (wanted, *(e.grad for e in exact)), strict=True):
        torch.testing.assert_close(ours.float(), theirs, rtol=1e-2, atol=1e-2)


def persistent_gemms(m):
    m.main(640, 768, 256)
    a, b = torch.randn(512, 128).half(), torch.randn(128, 1024).half()
    found = m.matmul_persistent(a, b, 64, 64, 32, 128, 2, use_persistent_primitive=False)
    torch.testing.assert_close(found, a @ b, rtol=1e-2, atol=1e-2)


def grouped_gemms(m):
    """The file prints a mismatch instead of failing."""
    for sizes, transposed in (([63, 77, 111, 280], False), ([64, 128], True)):
        a, b, *tables = m.construct_inputs(sizes, 256, 256, transposed, 64, "cuda", torch.float16)
        found = m.grouped_gemm(a, b, *tables, tuple(sizes), 64, 64, 64, transposed)
        torch.testing.assert_close(found, m.torch_gmm(a, b, sizes, tables[1], transposed), rtol=1e-2, atol=1e-2)


def paged_decoding(m):
    batch, heads, padded, page, width, values = 2, 64, 512, 64, 576, 512
    lengths = torch.tensor([300, 433], dtype=torch.int32)
    table = torch.arange(batch * padded // page, dtype=torch.int32).view(batch, -1)
    q, cache = torch.randn(batch, 1, heads, width).half(), torch.randn(table.numel(), page, 1, width).half()
    arguments = (q, table, cache, padded, page, batch, 1, lengths, heads, 1, width, values, True, torch.float16)
    m.run_tilelang_mla(*arguments)
    # The file never runs its split kernel, which has two launches and no mask for a partial page.
    lengths.copy_(torch.tensor([256, 448]))
    kernel = m.mla_decode_tilelang(batch, heads, 1, padded, values, width - values, 64, 64, 2, page)
    parts = [part.contiguous() for x in (q[:, 0], cache.flatten(0, 1)) for part in (x[..., :values], x[..., values:])]
    found = kernel(
        *parts, table, lengths, torch.empty(batch, heads, 2).half(), torch.empty(batch, heads, 2, 512).half()
    )
    torch.testing.assert_close(found, m.run_torch_mla(*arguments)[:, 0], rtol=1e-2, atol=1e-2)


def on_import(m):
    """The file has run, and checked, by now."""


CASES = [
    Case(ISSUE + "814"),
    Case(LANGUAGE + "chain_equal"),
    Case(LANGUAGE + "ternary"),
    Case(LANGUAGE + "if_range"),
    Case(LANGUAGE + "composable_index"),
    Case(ISSUE + "2624"),
    Case(ISSUE + "1115"),
    Case(ISSUE + "1008", fill_regions),
    Case(ISSUE + "1237", dynamic_extent, note="its kernel has no output to check"),
    Case(LANGUAGE + "annot"),
    Case(LANGUAGE + "alloc_var_cmp"),
    Case(ISSUE + "1744"),
    Case(ISSUE + "1846"),
    Case("examples/elementwise/example_elementwise_add", lambda m: m.main()),
    Case(LANGUAGE + "annotate_safe_value"),
    Case(LANGUAGE + "transpose"),
    Case("examples/norm/rms_norm", rms_norms),
    Case("examples/online_softmax/online_softmax", on_import),
    Case("examples/topk/example_topk", lambda m: m.main([])),
    Case(LANGUAGE + "scan", select="not annotations_preserved", note="without one test that reads TVM's IR text"),
    Case("examples/norm/layernorm", layer_norm),
    Case("examples/deepseek_mhc/example_mhc_post", lambda m: m.test(n=70, h=2560)),
    Case("examples/gemm/example_gemm", lambda m: m.main()),
    Case("examples/quickstart", on_import),
    Case(ISSUE + "96", select="small", note="without the 4096^3 size"),
    Case(ISSUE + "1697"),
    Case(KERNEL + "gemm", note="atol is 0.1 where the accumulator is float16"),
    Case(KERNEL + "gemm_with_stride"),
    Case(LANGUAGE + "pipeline"),
    Case("examples/dynamic_shape/example_dynamic", lambda m: (m.main(300, 200, 500), m.main(129, 640, 64))),
    Case("examples/gemm_splitk/example_tilelang_gemm_splitk", lambda m: m.main()),
    Case("examples/gemm/example_gemm_persistent", persistent_gemms),
    Case(LANGUAGE + "any_of"),
    Case("examples/gemm_streamk/example_tilelang_gemm_streamk", lambda m: m.main()),
    Case("examples/grouped_gemm/example_grouped_gemm_fwd", grouped_gemms),
    Case("examples/convolution/example_convolution", lambda m: m.main(["--n=2", "--c=32", "--h=20", "--w=24"])),
    Case("examples/flash_attention/example_mha_fwd_bhsd", lambda m: (m.main(), m.main(2, 3, 200, 328, 64, True))),
    Case(
        "examples/flash_attention/example_gqa_fwd_bshd",
        lambda m: (m.main(1, 8, 256, 64, False, 4), m.main(2, 4, 320, 64, True, 2)),
    ),
    Case("examples/blocksparse_attention/example_tilelang_block_sparse_attn", lambda m: m.main()),
    Case(
        "examples/attention_sink/example_mha_sink_fwd_bhsd",
        lambda m: (m.main(), m.main(1, 2, 512, 512, 64, window_size=128)),
    ),
    Case("examples/deepseek_nsa/example_tilelang_nsa_fwd", lambda m: m.main()),
    Case("examples/deepseek_mla/example_mla_decode_paged", paged_decoding),
]


class WideProducts(torch.overrides.TorchFunctionMode):
    """Sums the references' half-precision products in float32, as a GPU does. On a CPU that is also far quicker."""

    NAMES = ("matmul", "__matmul__", "mm", "bmm", "einsum", "conv2d")

    def __torch_function__(self, func, types, args=(), kwargs=None):
        halves = [a for a in args if isinstance(a, torch.Tensor) and a.dtype in (torch.float16, torch.bfloat16)]
        if getattr(func, "__name__", "") not in self.NAMES or not halves:
            return func(*args, **kwargs or {})
        wide = [a.float() if isinstance(a, torch.Tensor) else a for a in args]
        return func(*wide, **kwargs or {}).to(halves[0].dtype)


def make_strict():
    close = testing.torch_assert_close

    def every_element(a, b, rtol=1e-2, atol=1e-3, max_mismatched_ratio=None, **rest):
        test = os.environ.get("PYTEST_CURRENT_TEST", "")
        if "f16f16f16" in test:  # the sums are rounded to float16 at every step
            atol = 0.1
        elif "f32f32f32" in test and a.device.type == "cuda":  # tfloat32, which only a GPU rounds
            atol = 0.02
        close(a, b, rtol, atol, 0, equal_nan=False)

    def once(function, *args, **kwargs):
        function()
        return 1.0

    testing.torch_assert_close = profiler.torch_assert_close = every_element
    profiler.do_bench = stopwatch.do_bench = once
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills every new tensor with NaN


class NoSkips:
    def pytest_runtest_logreport(self, report):
        assert not report.skipped, f"{report.nodeid} was skipped"


def run_case(case, options, log):
    for stream in (1, 2):
        os.dup2(log.fileno(), stream)
    path = options.checkout / f"{case.path}.py"
    sys.dont_write_bytecode, sys.argv = True, [str(path)]
    sys.path.insert(0, str(path.parent))
    PROCESS.defaults = Settings(options.target)
    if options.serial:
        make = kernels.Options.of
        kernels.Options.of = lambda *args, **kwargs: replace(make(*args, **kwargs), mapping="serial")
    launches = []
    PROCESS.observers = [lambda launch: launches.append(None)]
    compat.install()
    torch.manual_seed(0)
    try:
        with WideProducts():
            if case.drive:
                case.drive(SimpleNamespace(**runpy.run_path(str(path), run_name=path.stem)))
            else:
                flags = ["-q", "-x", "--tb=short", "--noconftest", "-p", "no:cacheprovider", "-c", os.devnull]
                assert pytest.main([str(path), *flags, "-k", case.select], [NoSkips()]) == 0, "a test failed"
        assert launches, "no kernel was launched"
    except Exception:
        traceback.print_exc(limit=-8)
        sys.exit(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("words", nargs="*", metavar="WORD", help="run only the files whose paths hold one of these")
    parser.add_argument("--target")
    parser.add_argument("--serial", action="store_true", help="run the blocks in turn, without deriving a program")
    options = parser.parse_intermixed_args()
    cases = [case for case in CASES if not options.words or any(word in case.path for word in options.words)]
    if missing := [case.path for case in cases if not (options.checkout / f"{case.path}.py").is_file()]:
        parser.error(f"{options.checkout} is not a checkout of TileLang 0.1.13: it has no {missing[0]}.py")
    make_strict()
    passed = 0
    for case in cases:
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            start = time.perf_counter()
            # A fork spares each file the import of torch.
            child = multiprocessing.get_context("fork").Process(target=run_case, args=(case, options, log))
            child.start()
            child.join(TIME_LIMIT)
            child.kill()
            child.join()
            passed += child.exitcode == 0
            verdict, note = "ok  " if child.exitcode == 0 else "FAIL", case.note and f" ({case.note})"
            print(f"{verdict} {time.perf_counter() - start:5.1f} s  {case.path}.py{note}", flush=True)
            if child.exitcode:
                log.seek(0)
                print(*(f"       {line[:200].rstrip()}" for line in log.readlines()[-30:]), sep="\n", flush=True)
    print(f"{passed} of {len(cases)} files pass")
    return passed != len(cases)


if __name__ == "__main__":
    sys.exit(main())
