"""Text from distilgpt2 on Corelane's kernels, and the viewer's page for one of its blocks on a Wormhole's mesh.

python examples/generate.py [PROMPT] [-o block.html]

Both are checked against eager torch. It needs torch and transformers, and downloads the model.
"""

import argparse
import subprocess
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import corelane.pytorch

NEW_TOKENS, BLOCK_TOKENS = 32, 128


@torch.no_grad()
def generate(model, prompt, count):
    """The `count` greedy tokens after the prompt, and the logits that chose them."""
    tokens, logits, cache, new = [], [], {}, prompt
    for _ in range(count):
        result = model(new, use_cache=True, **cache)
        logits.append(result.logits[0, -1])
        tokens.append(int(logits[-1].argmax()))
        name = "cache" if "cache" in result else "past_key_values"  # as older versions of transformers call it
        cache, new = {name: result[name]}, torch.tensor([tokens[-1:]], device=prompt.device)
    return tokens, torch.stack(logits)


def write_text(model, tokenizer, text):
    prompt = tokenizer(text or tokenizer.bos_token, return_tensors="pt").input_ids
    with corelane.pytorch.report() as report:
        tokens, logits = generate(torch.compile(model, backend=corelane.pytorch.backend), prompt, NEW_TOKENS)
    print(text + tokenizer.decode(tokens), report, sep="\n\n")
    want_tokens, want_logits = generate(model, prompt, NEW_TOKENS)
    error = (logits - want_logits).abs().max().item()
    assert tokens == want_tokens and error < 1e-3, error
    print(f"Passed: the {NEW_TOKENS} tokens are eager torch's, and the logits are within {error:.1e}", flush=True)


@torch.no_grad()
def run_block(model):
    block, x = model.transformer.h[0], torch.randn(1, BLOCK_TOKENS, model.config.n_embd)
    found = torch.compile(block, backend=corelane.pytorch.backend)(x)
    torch.testing.assert_close(found, block(x), rtol=1e-3, atol=1e-3)
    print(f"Passed: the first block on {BLOCK_TOKENS} tokens")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("prompt", nargs="?", default="The best way to learn a new language is")
    parser.add_argument("-o", "--output", default="block.html", help="where the page goes")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="the name or folder of a GPT-2")
    parser.add_argument("--block", action="store_true", help="only run the first block")
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model).eval()
    if options.block:
        run_block(model)
    else:
        write_text(model, AutoTokenizer.from_pretrained(options.model), options.prompt)
        # `corelane view` draws every kernel that a script launches, so it is given one block and nothing else.
        view = [sys.executable, "-m", "corelane", "view", "--mesh", "wormhole", "-o", options.output]
        sys.exit(subprocess.call([*view, __file__, "--block", "--model", options.model]))
