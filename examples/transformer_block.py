"""One transformer block with distilgpt2's sizes and random weights. To see each of its kernels on a Wormhole:

corelane view --mesh wormhole -o block.html examples/transformer_block.py
"""

import numpy as np

from corelane import ops

TOKENS, WIDTH, HEADS = 128, 768, 12


def block(x, qkv, projection, up, down):
    q, k, v = ops.linear(ops.layer_norm(x), qkv).reshape(1, TOKENS, 3, HEADS, -1).transpose(2, 0, 3, 1, 4)
    attended = ops.attention(q, k, v, causal=True).transpose(0, 2, 1, 3).reshape(TOKENS, WIDTH)
    x = ops.linear(attended, projection, residual=x)
    return ops.linear(ops.linear(ops.layer_norm(x), up, activation="relu"), down, residual=x)


def in_numpy(x, qkv, projection, up, down):
    def normed(rows):
        return (rows - rows.mean(-1, keepdims=True)) / np.sqrt(rows.var(-1, keepdims=True) + 1e-5)

    q, k, v = (normed(x) @ qkv.T).reshape(TOKENS, 3, HEADS, -1).transpose(1, 2, 0, 3)
    weights = np.tril(np.exp(q @ k.swapaxes(1, 2) / np.sqrt(WIDTH // HEADS)))
    x = x + (weights @ v / weights.sum(-1, keepdims=True)).swapaxes(0, 1).reshape(TOKENS, WIDTH) @ projection.T
    return x + np.maximum(normed(x) @ up.T, 0) @ down.T


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    shapes = (3 * WIDTH, WIDTH), (WIDTH, WIDTH), (4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)
    arguments = [rng.standard_normal((TOKENS, WIDTH), np.float32)]
    arguments += [rng.standard_normal(shape, np.float32) * 0.02 for shape in shapes]
    np.testing.assert_allclose(block(*arguments), in_numpy(*arguments), atol=1e-2)  # loose enough for Wormhole
    print(f"Passed: a transformer block of {TOKENS} tokens")
