"""A Llama-style decoder's step as one tile program, which the compiler fuses into one launch.

python examples/decoder.py [PROMPT] [--model NAME] [--device cuda]

It writes 32 tokens with SmolLM2, and checks them against eager torch. It needs torch and transformers, and downloads
the model.
"""

import argparse
from typing import NamedTuple

import corelane.tile as T
from corelane import ops

NEW_TOKENS = 32


def rotate(qkv, angles, keys, values, layer, position, dtype):
    """Give the queries at their rotary position, and put the new key and value in the cache."""
    _, _, groups, _, dim = keys.shape
    heads, half = qkv.shape[1] // dim - 2 * groups, dim // 2
    queries = T.alloc_global((1, heads, 1, dim), dtype)
    with T.Kernel(heads + 2 * groups) as head:
        given, turned = T.alloc_shared((dim,), dtype), T.alloc_shared((dim,), dtype)
        cos, sin = T.alloc_shared((dim,), T.float32), T.alloc_shared((dim,), T.float32)
        T.copy(qkv[0, head * dim], given)
        T.copy(angles[position, 0, 0], cos)
        T.copy(angles[position, 1, 0], sin)
        for i in T.Parallel(dim):
            turned[i] = given[i] * cos[i] + given[(i + half) % dim] * sin[i]
        if head < heads:
            T.copy(turned, queries[0, head, 0, 0])
        elif head < heads + groups:
            T.copy(turned, keys[layer, 0, head - heads, position, 0])
        else:
            T.copy(given, values[layer, 0, head - heads - groups, position, 0])
    return queries


def gate(both, dtype, width=256):
    """`silu(g) * u`, of a row that has all of g and then all of u."""
    size = both.shape[1] // 2
    gated = T.alloc_global((1, size), dtype)
    with T.Kernel(T.ceildiv(size, width)) as block:
        g, u, result = (T.alloc_shared((width,), dtype) for _ in range(3))
        T.copy(both[0, block * width], g)
        T.copy(both[0, size + block * width], u)
        for i in T.Parallel(width):
            result[i] = g[i] * T.sigmoid(T.float32(g[i])) * u[i]
        T.copy(result, gated[0, block * width])
    return gated


def decoder_layer(x, layer, position, w, keys, values, dtype, eps):
    qkv = ops.linear(ops.rms_norm(x, w.norms[layer, 0], eps), w.qkv[layer])
    queries = rotate(qkv, w.angles, keys, values, layer, position, dtype)
    mixed = ops.attention(queries, keys[layer, :, :, : position + 1], values[layer, :, :, : position + 1])
    x = ops.linear(T.reshape(mixed, (1, w.out.shape[2])), w.out[layer], residual=x)
    both = ops.linear(ops.rms_norm(x, w.norms[layer, 1], eps), w.gate_up[layer])
    return ops.linear(gate(both, dtype), w.down[layer], residual=x)


class Weights(NamedTuple):
    """Each layer's are stacked along the first axis."""

    table: object
    head: object
    last_norm: object
    angles: object  # for each position, the cosines, and the sines with the first half negated
    norms: object
    qkv: object
    out: object
    gate_up: object
    down: object


@T.jit
def decode(
    token, position: T.int32, keys, values, table, head, last_norm, angles, norms, qkv, out, gate_up, down, dtype, eps
):
    """The logits after one more token. `keys` and `values` are the cache, which has room for `most` positions."""
    layers, groups, most, dim, words, width, inner, hidden = T.const(
        "layers, groups, most, dim, words, width, inner, hidden"
    )
    token: T.Tensor((1,), T.int64)
    keys: T.Tensor((layers, 1, groups, most, dim), dtype)
    values: T.Tensor((layers, 1, groups, most, dim), dtype)
    table: T.Tensor((words, width), dtype)
    head: T.Tensor((words, width), dtype)
    last_norm: T.Tensor((width,), dtype)
    angles: T.Tensor((most, 2, dim), T.float32)
    norms: T.Tensor((layers, 2, width), dtype)
    out: T.Tensor((layers, width, inner), dtype)
    qkv: T.Tensor((layers, inner + 2 * groups * dim, width), dtype)
    down: T.Tensor((layers, width, hidden), dtype)
    gate_up: T.Tensor((layers, 2 * hidden, width), dtype)
    assert 0 <= position < most, "the cache is full"

    weights = Weights(table, head, last_norm, angles, norms, qkv, out, gate_up, down)
    x = ops.embedding(token, table)
    for layer in range(layers):
        x = decoder_layer(x, layer, position, weights, keys, values, dtype, eps)
    return ops.linear(ops.rms_norm(x, last_norm, eps), head)


class Decoder:
    """The weights of one of transformers' Llama models as `decode` takes them, and a cache."""

    def __init__(self, model, most, step=decode):
        import torch

        def stacked(*names):
            return torch.stack([torch.cat([each.get_submodule(name).weight for name in names]) for each in layers])

        inner, layers, config = model.model, model.model.layers, model.config
        table, dim = inner.embed_tokens.weight.detach(), config.head_dim
        cos, sin = inner.rotary_emb(table[:1].float(), torch.arange(most, device=table.device)[None])
        sin[..., : dim // 2] *= -1
        with torch.no_grad():
            self.weights = Weights(
                table,
                model.lm_head.weight.detach(),
                inner.norm.weight.detach(),
                torch.stack([cos[0], sin[0]], 1),
                stacked("input_layernorm", "post_attention_layernorm").view(len(layers), 2, -1),
                stacked("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
                stacked("self_attn.o_proj"),
                stacked("mlp.gate_proj", "mlp.up_proj"),
                stacked("mlp.down_proj"),
            )
        self.cache = tuple(table.new_zeros(len(layers), 1, config.num_key_value_heads, most, dim) for _ in range(2))
        self.constants, self.step = (str(table.dtype).removeprefix("torch."), config.rms_norm_eps), step

    def arguments(self, token, position):
        return token, position, *self.cache, *self.weights, *self.constants

    def __call__(self, token, position):
        return self.step(*self.arguments(token, position))[0]


def generate(decoder, prompt, count):
    """The greedy tokens after a prompt, which goes in one token at a time too."""
    tokens = list(prompt.split(1))
    for position in range(len(prompt) + count - 1):
        logits = decoder(tokens[position], position)
        if position + 1 == len(tokens):
            tokens.append(logits.argmax()[None])
    return [int(token) for token in tokens[len(prompt) :]]


if __name__ == "__main__":
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompt", nargs="?", default="The best way to learn a new language is")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the name or folder of a Llama")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).eval().to(options.device)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer(options.prompt or tokenizer.bos_token, return_tensors="pt").input_ids.to(options.device)
    tokens = generate(Decoder(model, prompt.shape[1] + NEW_TOKENS), prompt[0], NEW_TOKENS)
    print(options.prompt + tokenizer.decode(tokens))
    wanted = model.generate(prompt, do_sample=False, max_new_tokens=NEW_TOKENS, eos_token_id=None)
    assert tokens == wanted[0, prompt.shape[1] :].tolist()
    print(f"Passed: the {NEW_TOKENS} tokens are eager torch's")
