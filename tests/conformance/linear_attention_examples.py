"""TileLang's examples whose references are Triton kernels. Triton's interpreter runs those on the CPU.

They need `triton` 3.4, and `fla-core` 0.3.2. The interpreter has no bfloat16, so the examples are asked for float32.
"""

import contextlib
import importlib.machinery
import os
import sys
from dataclasses import replace

import torch
from harness import close

os.environ["TRITON_INTERPRET"] = "1"  # before torch imports it


def interpret_triton(path):
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice

    tune = triton.autotune
    triton.autotune = lambda configs, key, **rest: tune(configs[:1], key)
    libdevice.fast_expf, libdevice.exp2, libdevice.fast_logf, libdevice.fast_log2f = tl.exp, tl.exp2, tl.log, tl.log2
    torch.cuda.device = torch.cpu.device = lambda index: contextlib.nullcontext()
    torch.cuda.profiler.start = torch.cuda.profiler.stop = lambda: None


def with_triton(case):
    if not all(map(importlib.machinery.PathFinder.find_spec, ("triton", "fla"))):
        return replace(case, verdict=("left out", "its reference needs triton and fla-core"))
    return replace(case, before=interpret_triton)


def where_written(found, wanted):
    """Both kernels leave parts of some outputs as they were, which is NaN."""
    written = found.isfinite() & wanted.isfinite()
    assert written.float().mean() > 0.1, "too little is written"
    close(found[written], wanted[written])


def shrunk(compare=close, **sizes):
    """The file's own test at a small size, with what it only prints compared."""

    def drive(m):
        def small(**given):
            wide = {name: "float32" if name.endswith("dtype") else value for name, value in given.items()}
            test(**wide | {"S": 128, "H": 2} | sizes)

        test, m.run_test = m.run_test, small
        for module in filter(None, (m, sys.modules.get("test_utils"), sys.modules.get("test_utils_kda"))):
            module.compare_tensors = lambda name, x, y: compare(x, y)
            module.assert_similar = lambda x, y, *args, **kwargs: compare(x, y)
            module.do_bench = lambda *args, **kwargs: 1.0
        m.main()

    return drive


def token_parallel(m):
    """The file only times its kernel."""
    results = []
    reference, make = m.chunk_kda_fwd_intra_token_parallel, m.tilelang_chunk_kda_fwd_intra_token_parallel
    m.chunk_kda_fwd_intra_token_parallel = lambda **given: results.append(reference(**given)) or results[-1]
    m.tilelang_chunk_kda_fwd_intra_token_parallel = lambda *sizes: (
        lambda *x: results.append(make(*sizes)(*x)) or results[-1]
    )
    shrunk(S=64)(m)
    for wanted, found in zip(*results, strict=True):
        where_written(found, wanted)


def linear_attention(m):
    m.do_bench = lambda *args, **kwargs: 1.0
    m.fused_chunk_linear_attn = lambda q, k, v, **rest: m.ref_program(q, k, v)  # it is only timed
    m.main(1, 128, 2, 64)


def as_script(m):
    with open(m.__file__) as source:
        exec(compile(source.read(), m.__file__, "exec"), vars(m) | {"__name__": "__main__"})


GDN = ("delta_bwd", "delta_h", "o", "o_bwd", "scaled_dot_kkt")
KDA = ("bwd_dqkwg", "bwd_dv", "bwd_gla_dA", "bwd_intra", "delta_bwd", "delta_h_fwd", "o")
DRIVERS = {
    **{f"gdn/example_chunk_{name}": shrunk() for name in GDN},
    **{f"gdn/example_{name}": shrunk() for name in ("cumsum", "wy_fast", "wy_fast_bwd_split")},
    **{f"kda/chunk_{name}": shrunk() for name in KDA},
    **{f"kda/{name}": shrunk() for name in ("wy_fast", "wy_fast_bwd")},
    "kda/chunk_inter_solve_fused": shrunk(where_written),
    "kda/chunk_intra_token_parallel": token_parallel,
    **{f"linear_attention/example_linear_attn_{name}": linear_attention for name in ("fwd", "bwd")},
    **{f"deepseek_nsa/example_tilelang_nsa_{name}": as_script for name in ("bwd", "fwd_varlen")},
}
