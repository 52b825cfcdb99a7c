"""Fused launches beside separate ones, and a fused decoder beside torch.

python benchmarks/fusion.py predicted   on the n150, by the timing model
python benchmarks/fusion.py host        a step of a decoder with SmolLM2-135M's shapes, in float32
python benchmarks/fusion.py gpu         a step with Llama-3.2-1B's shapes, in bfloat16, beside torch.compile
"""

import statistics
import sys
import time
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np

import corelane as cl
import corelane.tile as T
from corelane import ops
from corelane.runtime.driver.predictions import predict

sys.path.insert(0, str(Path(__file__).parents[1]))
from examples import decoder, tile_streaming

SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
SMOL |= {"head_dim": 64, "num_hidden_layers": 30, "vocab_size": 49152}
LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA |= {"head_dim": 64, "num_hidden_layers": 16, "vocab_size": 128256}


def gelu_then_product(x, up, down):
    return ops.linear(ops.gelu(x), up)


def mlp(x, up, down):
    return ops.linear(ops.linear(x, up, activation="relu"), down)


def on_matrices(body, m, k, n):
    def model(x, up, down):
        x: T.Tensor((m, k), T.bfloat16)
        up: T.Tensor((n, k), T.bfloat16)
        down: T.Tensor((k, n), T.bfloat16)
        return body(x, up, down)

    return model, [np.empty(shape, ml_dtypes.bfloat16) for shape in ((m, k), (n, k), (k, n))]


def one_layer(sizes, past):
    width, hidden, heads, groups, dim, *_ = sizes.values()
    shapes = [(1, width), *[(1, 1, groups, past + 1, dim)] * 2, (1, 2, width), (1, (heads + 2 * groups) * dim, width)]
    shapes += [(1, width, heads * dim), (1, 2 * hidden, width), (1, width, hidden)]

    def layer(x, keys, values, norms, qkv, out, gate_up, down, angles):
        x: T.Tensor(shapes[0], T.bfloat16)
        keys: T.Tensor(shapes[1], T.bfloat16)
        values: T.Tensor(shapes[2], T.bfloat16)
        norms: T.Tensor(shapes[3], T.bfloat16)
        qkv: T.Tensor(shapes[4], T.bfloat16)
        out: T.Tensor(shapes[5], T.bfloat16)
        gate_up: T.Tensor(shapes[6], T.bfloat16)
        down: T.Tensor(shapes[7], T.bfloat16)
        angles: T.Tensor((past + 1, 2, dim), T.float32)
        weights = decoder.Weights(None, None, None, angles, norms, qkv, out, gate_up, down)
        return decoder.decoder_layer(x, 0, past, weights, keys, values, "bfloat16", 1e-5)

    return layer, [*(np.empty(shape, ml_dtypes.bfloat16) for shape in shapes), np.empty((past + 1, 2, dim), "f")]


def predicted():
    cases = {
        "GELU, then a product, 512 x 512 x 1024": on_matrices(gelu_then_product, 512, 512, 1024),
        "a two-layer MLP, 256 x 512 x 2048": on_matrices(mlp, 256, 512, 2048),
        "three recurrent layers, 16 steps of 128 x 64": (
            tile_streaming.recurrent_layers.func,
            [np.empty(shape, ml_dtypes.bfloat16) for shape in ((16, 128, 64), (3, 2, 64, 64))],
        ),
        "a decoder layer of SmolLM2-135M, 127 cached positions": one_layer(SMOL, 127),
        "a decoder layer of Llama-3.2-1B, 1,023 cached positions": one_layer(LLAMA, 1023),
    }
    print("| program | fused, cycles | apart | gain | bytes written to DRAM, fused | apart |\n" + "| --- " * 6 + "|")
    for name, (function, tensors) in cases.items():
        launches = (T.jit(function, mesh="n150", mapping={"fuse": fuse}).lower(*tensors) for fuse in (None, False))
        fused, apart = (predict(each.compiled.kernel, each.compiled.mesh) for each in launches)
        times = f"{fused.cycles:,.0f} | {apart.cycles:,.0f} | {apart.cycles / fused.cycles:.2f}x"
        print(f"| {name} | {times} | {fused.dram_bytes[1]:,.0f} | {apart.dram_bytes[1]:,.0f} |", flush=True)


def step(sizes, dtype, device, past, tolerance):
    """Random weights. The cache is filled by torch, and all then decode the same next token again and again."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

    torch.set_grad_enabled(False)
    with torch.device(device):
        model = LlamaForCausalLM(LlamaConfig(tie_word_embeddings=True, **sizes)).eval().to(getattr(torch, dtype))
        tokens, cache = torch.randint(sizes["vocab_size"], (1, past + 1)), StaticCache(model.config, past + 1)
    model(tokens[:, :past], past_key_values=cache)
    token, lengths = tokens[:, past:].clone(), [layer.cumulative_length for layer in cache.layers]
    forward = torch.compile(model, mode="reduce-overhead") if device == "cuda" else model
    full = [length.clone() for length in lengths]

    def peer():
        torch._foreach_copy_(lengths, full)
        return forward(token, past_key_values=cache).logits[0, 0]

    def finish():
        return torch.cuda.synchronize() if device == "cuda" else None

    want, runs = peer().float(), {"torch": peer}
    for name, fuse in (("fused", True), ("apart", False)):
        ours = decoder.Decoder(model, past + 1, decoder.decode.using(mapping={"fuse": fuse}))
        for own, part in zip(ours.cache, ("keys", "values"), strict=True):
            own.copy_(torch.stack([getattr(layer, part) for layer in cache.layers]))
        runs[name], start = lambda ours=ours: ours(token[0], past), time.perf_counter()
        error = float((runs[name]().float() - want).norm() / want.norm())
        print(f"{name}: the first call took {time.perf_counter() - start:.1f} s; the logits' error is {error:.1e}")
        assert error < tolerance
    weights = torch.empty(sum(weight.nbytes for weight in model.parameters()) // 2, dtype=torch.uint8, device=device)
    runs["a copy that moves as many bytes"] = partial(torch.empty_like(weights).copy_, weights)
    times = {name: [] for name in runs}
    for _ in range(15):
        for name, run in runs.items():
            run(), finish()
            start = time.perf_counter()
            run(), run(), run(), finish()
            times[name].append((time.perf_counter() - start) / 3)
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, seconds in medians.items():
        print(f"{name}: {seconds * 1e3:.3f} ms; fused is {seconds / medians['fused']:.2f}x as fast")
    cl.synchronize()


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["predicted"]:
            predicted()
        case ["host"]:
            step(SMOL, "float32", "cpu", 127, 1e-4)
        case ["gpu"]:
            step(LLAMA, "bfloat16", "cuda", 1024, 5e-2)
        case _:
            sys.exit(__doc__)
