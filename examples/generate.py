"""Text from distilgpt2 on Corelane's kernels, checked against eager torch. It needs torch and transformers.

python examples/generate.py [PROMPT]
"""

import sys

import torch

import corelane.pytorch

MODEL = "distilbert/distilgpt2"


@torch.no_grad()
def generate(model, prompt, count):
    """The `count` greedy tokens after the prompt, and the logits that chose them."""
    tokens, logits, cache, new = [], [], None, prompt
    for _ in range(count):
        result = model(new, past_key_values=cache, use_cache=True)
        logits.append(result.logits[0, -1])
        tokens.append(int(logits[-1].argmax()))
        cache, new = result.past_key_values, torch.tensor([tokens[-1:]], device=prompt.device)
    return tokens, torch.stack(logits)


if __name__ == "__main__":
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = sys.argv[1] if len(sys.argv) > 1 else "The best way to learn a new language is"
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModelForCausalLM.from_pretrained(MODEL).eval()
    prompt = tokenizer(text, return_tensors="pt").input_ids
    with corelane.pytorch.report() as report:
        tokens, logits = generate(torch.compile(model, backend="corelane"), prompt, 32)
    print(text + tokenizer.decode(tokens), report, sep="\n\n")
    want_tokens, want_logits = generate(model, prompt, 32)
    error = (logits - want_logits).abs().max().item()
    assert tokens == want_tokens and error < 1e-3, error
    print(f"Passed: the 32 tokens are eager torch's, and the logits are within {error:.1e}")
