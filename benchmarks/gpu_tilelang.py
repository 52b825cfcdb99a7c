"""TileLang's examples on a GPU, unchanged and by their own `run_regression_perf`, beside TileLang itself.

python benchmarks/gpu_tilelang.py CHECKOUT [WORD ...]

Each example and compiler has a process. Several compile at once, and are then timed in turn. Both draw the same inputs,
and samples of all the tensors that the timed functions hold or return are compared. Some agree only once
sorted: `topk_selector` has no fixed order, and TileLang permutes a tensor that `T.annotate_layout` names.
"""

import importlib.util
import multiprocessing
import os
import statistics
import sys
from contextlib import redirect_stdout, suppress
from inspect import isfunction
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).parent.parent))

import corelane.tile.profiler
from corelane import compat

EXAMPLES = {  # with sizes, where the example's own take microseconds or many gigabytes
    # With fewer heads than a block has rows, the first two index past the end of `sinks`.
    "attention_sink/example_gqa_sink_bwd_bhsd": {"H": 128, "N_CTX": 1024},
    "attention_sink/example_mha_sink_bwd_bhsd": {"H": 128, "N_CTX": 1024},
    "attention_sink/example_mha_sink_fwd_bhsd": {},
    "blocksparse_attention/example_tilelang_block_sparse_attn": {},
    "blocksparse_attention/example_tilelang_sparse_gqa_decode_varlen_indice": {},
    "blocksparse_attention/example_tilelang_sparse_gqa_decode_varlen_mask": {},
    "blocksparse_gemm/example_blocksparse_gemm": {},
    "cast/example_group_per_split_token_cast_to_fp8": {},
    "cast/example_per_token_cast_to_fp8": {},
    "deepseek_mhc/example_mhc_post": {},
    "deepseek_mhc/example_mhc_pre": {},
    "deepseek_nsa/example_tilelang_nsa_decode": {},
    "deepseek_nsa/example_tilelang_nsa_fwd": {},
    "deepseek_v32/fp8_lighting_indexer": {"S": 2048, "SKV": 4096},
    "deepseek_v32/sparse_mla_bwd": {"S": 256, "SKV": 512, "topk": 256},
    "deepseek_v32/sparse_mla_fwd": {"S": 1024, "SKV": 4096, "H": 64, "topk": 512},
    "deepseek_v32/topk_selector": {},
    "dequantize_gemm/example_dequant_gemm_bf16_fp4_hopper": {"fast_dequant": False},
    "dequantize_gemm/example_dequant_gemm_bf16_mxfp4_hopper": {"fast_dequant": False},
    "dequantize_gemm/example_dequant_gemm_fp4_hopper": {},
    "dynamic_shape/example_dynamic": {},
    "elementwise/example_elementwise_add": {},
    "flash_attention/example_gqa_bwd": {},
    "flash_attention/example_gqa_bwd_tma_reduce_varlen": {},
    "flash_attention/example_gqa_fwd_bshd": {"batch": 2, "heads": 32, "seq_len": 2048, "groups": 16},
    "flash_attention/example_mha_bwd_bhsd": {},
    "flash_attention/example_mha_fwd_bshd": {"batch": 2},
    "flash_attention/example_mha_fwd_varlen": {},
    "flash_decoding/example_gqa_decode": {},
    "flash_decoding/example_mha_inference": {},
    "fusedmoe/example_fusedmoe_tilelang": {"d_hidden": 2048, "d_expert": 1024, "seq_len": 2048},
    "gemm/example_gemm": {},
    "gemm/example_gemm_persistent": {},
    "gemm_fp8/example_tilelang_gemm_fp8": {},
    "gemm_fp8/example_tilelang_gemm_fp8_2xAcc": {},
    "gemm_splitk/example_tilelang_gemm_splitk": {},
    "gemv/example_gemv": {},
    "linear_attention/example_linear_attn_bwd": {},
    "linear_attention/example_linear_attn_fwd": {},
    "seer_attention/block_sparse_attn_tilelang": {},
    "topk/example_topk": {},
}
AT_ONCE, SAMPLES = 15, 8192
LEAD = 1_500_000  # cycles of the GPU, in which an example's Python may do what it likes before it launches


def sample(x):
    """Some of its elements, and the same places once it is sorted."""
    x = x.detach().flatten().float().nan_to_num(0, 0, 0)
    places = torch.randint(x.numel(), (SAMPLES,), generator=torch.Generator().manual_seed(0), device="cpu")
    return [each[places.to(x.device)].cpu().numpy() for each in (x, x.sort().values if x.numel() < 1 << 25 else x)]


def results(function):
    """Samples of what its callees return, and of the tensors that it holds."""
    seen = [cell.cell_contents for cell in function.__closure__ or ()] if isfunction(function) else []

    def watch(frame, event, value):
        if event == "return" and frame.f_back.f_code is getattr(function, "__code__", results.__code__):
            seen.extend(value if isinstance(value, list | tuple) else [value])

    sys.setprofile(watch)
    function()
    sys.setprofile(None)
    return [sample(x) for x in seen if torch.is_tensor(x) and x.numel()]


def verdict(ours, theirs):
    if not ours or len(ours) != len(theirs):
        return "UNCHECKED"
    for n, manner in enumerate(("", " in another order")):
        error = max(
            np.linalg.norm(a[n] - b[n]) / (np.linalg.norm(b[n]) or 1) for a, b in zip(ours, theirs, strict=True)
        )
        if error < 2e-2:
            return f"they agree{manner}, to {error:.0e}"
    return f"they DIFFER, by {error:.0e}"


def with_the_same_inputs(profiler):
    """The two compilers' profilers draw from the same distributions, but not the same numbers."""

    def inputs(*args, drawn=profiler._get_inputs, **kwargs):
        tensors = drawn(*args, **kwargs)
        torch.manual_seed(0)
        for x in tensors:
            x.copy_(torch.randn(x.shape, device=x.device) if x.is_floating_point() else torch.randint_like(x, 4))
        return tensors

    profiler._get_inputs = inputs


def serve(path, sizes, is_ours, pipe):
    from benchmarks.gpu import burst  # after the fork, like all that may start CUDA

    timed = []

    def note(function, *_, **__):
        timed.append((function, results(function)))
        return 1.0

    if is_ours:
        compat.install()
        corelane.tile.profiler.do_bench = note
    torch.use_deterministic_algorithms(True, warn_only=True)  # which fills every new tensor with NaN
    importlib.import_module("tilelang.profiler").do_bench = note
    with_the_same_inputs(sys.modules["tilelang.profiler"].Profiler)
    for name in ("fla", "fla.ops", "fla.ops.linear_attn", "fla.modules", "fla.modules.l2norm"):  # only for inputs
        sys.modules[name] = mock.Mock(l2norm_fwd=lambda x: (F.normalize(x, dim=-1), None))
    sys.argv, sys.path[0] = [str(path)], str(path.parent)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        spec.loader.exec_module(module)
        torch.manual_seed(0)
        module.run_regression_perf(**sizes)
    torch.use_deterministic_algorithms(False)
    torch.cuda.synchronize()
    pipe.send([each for _, samples in timed for each in samples])
    pipe.recv()
    pipe.send(sum(burst(function, lead=LEAD) for function, _ in timed))
    pipe.recv()


def start(checkout, name, is_ours):
    near, far = multiprocessing.Pipe()
    arguments = Path(checkout, "examples", f"{name}.py"), EXAMPLES[name], is_ours, far
    process = multiprocessing.get_context("fork").Process(target=serve, args=arguments, daemon=True)
    process.start()
    far.close()
    return process, near


def compare(checkout, names):
    workers = {name: [start(checkout, name, is_ours) for is_ours in (True, False)] for name in names}
    found = {}
    for name, pair in workers.items():
        with suppress(EOFError):  # the process has said why
            found[name] = [pipe.recv() for _, pipe in pair]
    for name, pair in workers.items():
        if name not in found:
            print(f"{name}: FAILED")
            continue
        ours, theirs = ((pipe.send(None), pipe.recv())[1] for _, pipe in pair)
        times = f"{ours * 1e6:.1f} us and {theirs * 1e6:.1f} us"
        print(f"{name}: {times}, {theirs / ours:.2f}x; {verdict(*found[name])}", flush=True)
        yield theirs / ours
    for pair in workers.values():
        for process, _ in pair:
            process.kill()


if __name__ == "__main__":
    checkout, *words = sys.argv[1:] or sys.exit(__doc__)
    waiting, ratios = (name for name in EXAMPLES if not words or any(word in name for word in words)), []
    while names := list(islice(waiting, AT_ONCE)):
        ratios += compare(checkout, names)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")
