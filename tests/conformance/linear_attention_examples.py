"""TileLang's examples whose references are Triton kernels. Triton's interpreter runs those on the CPU.

They need `triton` 3.4, and `fla-core` 0.3.2. The interpreter has no bfloat16, so the examples are asked for float32.
"""

import contextlib
import importlib.machinery
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from harness import close

os.environ.update(TRITON_INTERPRET="1", FLA_USE_FAST_OPS="1")  # before torch imports triton


def interpret_triton(path):
    import triton
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    tune = triton.autotune
    triton.autotune = lambda configs, key, **rest: tune(configs[:1], key)
    for theirs, plain in {"fast_expf": "exp", "exp2": "exp2", "fast_logf": "log", "fast_log2f": "log2"}.items():
        setattr(libdevice, theirs, lambda x, name=plain: getattr(tl, name)(x))
    patch = interpreter._patch_lang_tensor

    def patch_for_todays_numpy(tensor):
        patch(tensor)
        tensor.__index__ = lambda self: self.handle.data.item()

    interpreter._patch_lang_tensor = patch_for_todays_numpy
    torch.cuda.device = torch.cpu.device = lambda index: contextlib.nullcontext()
    torch.cuda.profiler.start = torch.cuda.profiler.stop = lambda: None


def with_triton(case):
    if not all(map(importlib.machinery.PathFinder.find_spec, ("triton", "fla"))):
        return replace(case, verdict=("left out", "its reference needs triton and fla-core"))
    return replace(case, before=interpret_triton)


ORDERS = {  # of the arguments, in the version of fla that the examples were written for
    "chunk_fwd_o": "q k v h g scale",
    "chunk_bwd_dqkwg": "q k v g do h dh dv w",
    "chunk_scaled_dot_kkt_fwd": "k beta g",
    "recompute_w_u_fwd": "k v beta g A cu_seqlens",
}


def by_name(function, names, *args, **kwargs):
    return function(**dict(zip(names, args, strict=True)), **kwargs)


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
        for name, order in ORDERS.items():
            if getattr(getattr(m, name, None), "__module__", "").startswith("fla."):
                setattr(m, name, partial(by_name, getattr(m, name), order.split()))
        for module in (
            m,
            importlib.import_module("test_utils_kda" if "kda" in Path(m.__file__).parts else "test_utils"),
        ):
            module.compare_tensors = lambda name, x, y: compare(x, y)
            module.assert_similar = lambda x, y, *args, **kwargs: compare(x, y)
            module.do_bench = lambda *args, **kwargs: 1.0
        m.main()

    return drive


def decaying(place):
    """A gate is a falling sum of logarithms. On the file's random one, versions of the reference disagree."""

    def drive(m):
        def prepare_input(*args, **kwargs):
            inputs = list(prepare(*args, **kwargs))
            inputs[place] = -(torch.rand_like(inputs[place]) / 8).unflatten(1, (-1, 64)).cumsum(2).flatten(1, 2)
            return inputs

        prepare, m.prepare_input = m.prepare_input, prepare_input
        shrunk()(m)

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


GATES = {"chunk_o": 4, "chunk_o_bwd": 4, "chunk_scaled_dot_kkt": 2, "wy_fast_bwd_split": 3}  # among the inputs
KDA = ("bwd_dqkwg", "bwd_dv", "bwd_gla_dA", "delta_bwd", "delta_h_fwd", "o")
DRIVERS = {
    **{f"gdn/example_{name}": shrunk() for name in ("chunk_delta_bwd", "cumsum", "wy_fast")},
    **{f"gdn/example_{name}": decaying(place) for name, place in GATES.items()},
    "gdn/example_chunk_delta_h": shrunk(use_initial_state=True),  # which its reference is given in any case
    **{f"kda/chunk_{name}": shrunk() for name in KDA},
    **{f"kda/{name}": shrunk() for name in ("wy_fast", "wy_fast_bwd")},
    "kda/chunk_bwd_intra": shrunk(S=64, H=1),
    "kda/chunk_inter_solve_fused": shrunk(where_written, S=64, H=1),
    "kda/chunk_intra_token_parallel": token_parallel,
    **{f"linear_attention/example_linear_attn_{name}": linear_attention for name in ("fwd", "bwd")},
    **{f"deepseek_nsa/example_tilelang_nsa_{name}": as_script for name in ("bwd", "fwd_varlen")},
}
