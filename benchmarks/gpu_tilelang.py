"""TileLang's examples on a GPU, unchanged and by their own `run_regression_perf`, beside TileLang itself.

python benchmarks/gpu_tilelang.py CHECKOUT [WORD ...]

Each example and compiler has a process. Several compile at once, and are then timed in turn. Both draw the same inputs,
so the sizes of their results must agree to 1%. A timed function that shows no result is "unchecked".
"""

import importlib.util
import math
import multiprocessing
import os
import statistics
import sys
from contextlib import redirect_stdout, suppress
from inspect import isfunction
from itertools import islice, zip_longest
from pathlib import Path
from unittest import mock

import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).parent.parent))

import corelane.tile.profiler
from corelane import compat

EXAMPLES = {  # with sizes, where the example's own take microseconds or many gigabytes
    "attention_sink/example_mha_sink_fwd_bhsd": {},
    "blocksparse_attention/example_tilelang_block_sparse_attn": {},
    "blocksparse_attention/example_tilelang_sparse_gqa_decode_varlen_indice": {},
    "blocksparse_gemm/example_blocksparse_gemm": {},
    "cast/example_per_token_cast_to_fp8": {},
    "deepseek_mhc/example_mhc_post": {},
    "deepseek_mhc/example_mhc_pre": {},
    "deepseek_nsa/example_tilelang_nsa_decode": {},
    "deepseek_nsa/example_tilelang_nsa_fwd": {},
    "deepseek_v32/fp8_lighting_indexer": {"S": 2048, "SKV": 4096},
    "deepseek_v32/sparse_mla_bwd": {"S": 256, "SKV": 512, "topk": 256},
    "deepseek_v32/sparse_mla_fwd": {"S": 1024, "SKV": 4096, "H": 64, "topk": 512},
    "deepseek_v32/topk_selector": {},
    "dequantize_gemm/example_dequant_gemm_fp4_hopper": {},
    "dynamic_shape/example_dynamic": {},
    "elementwise/example_elementwise_add": {},
    "flash_attention/example_gqa_bwd": {},
    "flash_attention/example_gqa_fwd_bshd": {"batch": 2, "heads": 32, "seq_len": 2048, "groups": 16},
    "flash_attention/example_mha_fwd_varlen": {},
    "flash_decoding/example_gqa_decode": {},
    "flash_decoding/example_mha_inference": {},
    "gemm/example_gemm": {},
    "gemm/example_gemm_persistent": {},
    "gemm_fp8/example_tilelang_gemm_fp8_2xAcc": {},
    "gemm_splitk/example_tilelang_gemm_splitk": {},
    "linear_attention/example_linear_attn_bwd": {},
    "linear_attention/example_linear_attn_fwd": {},
    "topk/example_topk": {},
}
AT_ONCE = 15
LEAD = 1_500_000  # cycles of the GPU, in which an example's Python may do what it likes before it launches


def magnitudes(values):
    return [float(x.detach().float().nan_to_num(0, 0, 0).abs().mean()) for x in values if torch.is_tensor(x)]


def results(function):
    """The mean magnitudes of what its callees return, and of the tensors that it holds and changes."""
    held, returned = [cell.cell_contents for cell in function.__closure__ or ()] if isfunction(function) else [], []
    before = magnitudes(held)

    def watch(frame, event, value):
        if event == "return" and frame.f_back.f_code is getattr(function, "__code__", results.__code__):
            returned.extend(value if isinstance(value, list | tuple) else [value])

    sys.setprofile(watch)
    function()
    sys.setprofile(None)
    return magnitudes(returned) + [new for old, new in zip(before, magnitudes(held), strict=True) if new != old]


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
    pipe.send([size for _, sizes in timed for size in sizes])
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
        agree = all(math.isclose(*sizes, rel_tol=1e-2) for sizes in zip_longest(*found[name], fillvalue=math.nan))
        verdict = f"they DIFFER: {found[name]}" if not agree else "they agree" if found[name][0] else "unchecked"
        print(f"{name}: {ours * 1e6:.1f} us and {theirs * 1e6:.1f} us, {theirs / ours:.2f}x; {verdict}", flush=True)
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
