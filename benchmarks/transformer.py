"""Models under torch.compile's "corelane" back end, beside eager torch and the default back end.

python benchmarks/transformer.py host [--no-inductor]   distilgpt2: a 512-token prefill and a decode step
python benchmarks/transformer.py gpu [--no-inductor]    one bfloat16 transformer block
"""

import sys

import torch
import torch.nn.functional as F
from timing import compare

import corelane.pytorch


def versions(model):
    # Each back end keeps its own graphs of the model's code, and they count against one limit.
    torch._dynamo.config.recompile_limit = 32
    found = {"eager": model, "corelane": torch.compile(model, backend=corelane.pytorch.backend)}
    return found if "--no-inductor" in sys.argv else found | {"inductor": torch.compile(model)}


def show(title, seconds):
    elements = (f"{name} {1e3 * taken:.2f} ms ({seconds['eager'] / taken:.2f}x)" for name, taken in seconds.items())
    print(f"{title}: {', '.join(elements)}", flush=True)


def decoder(model, prompt):
    """A function that decodes eight more tokens, as a generation loop would."""
    result = model(prompt, use_cache=True)
    cache = {name: result[name] for name in ("cache", "past_key_values") if name in result}  # by transformers' version

    def steps():
        for token in range(8):
            logits = model(torch.tensor([[token]]), use_cache=True, **cache).logits
        return logits

    return steps


def host():
    from transformers import AutoModelForCausalLM

    models = versions(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval())
    prompt = torch.randint(50257, (1, 512))
    prefills = {name: lambda model=model: model(prompt, use_cache=True).logits for name, model in models.items()}
    decoders = {name: decoder(model, prompt) for name, model in models.items()}
    for title, steps, functions in (("512-token prefill", 1, prefills), ("decode step after 512", 8, decoders)):
        results = {name: function() for name, function in functions.items()}
        torch.testing.assert_close(results["corelane"], results["eager"], rtol=0, atol=1e-3)
        show(title, {name: taken / steps for name, taken in compare(functions, rounds=7).items()})


class Block(torch.nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.first, self.second = heads, torch.nn.LayerNorm(width), torch.nn.LayerNorm(width)
        self.qkv, self.mix = torch.nn.Linear(width, 3 * width), torch.nn.Linear(width, width)
        self.up, self.down = torch.nn.Linear(width, 4 * width), torch.nn.Linear(4 * width, width)

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = self.qkv(self.first(x)).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind()
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(heads.transpose(1, 2).reshape(batch, length, width))
        return x + self.down(F.gelu(self.up(self.second(x)), approximate="tanh"))


def gpu():
    for batch, length, width, heads in ((16, 1024, 768, 12), (4, 2048, 2048, 16)):
        torch.compiler.reset()
        block, x = Block(width, heads).cuda().bfloat16(), torch.randn(batch, length, width).cuda().bfloat16()
        models = versions(block)
        with corelane.pytorch.report() as report:
            error = (models["corelane"](x) - block(x)).float().norm() / block(x).float().norm()
        assert error < 1e-2 and report.share > 0.99, (error, str(report))

        def twenty(model, x=x):
            for _ in range(20):
                model(x)
            torch.cuda.synchronize()

        seconds = compare({name: lambda model=model: twenty(model) for name, model in models.items()})
        title = f"{torch.cuda.get_device_name()}, {batch} x {length} tokens, width {width}"
        show(title, {name: taken / 20 for name, taken in seconds.items()})


if __name__ == "__main__":
    with torch.no_grad():
        {"host": host, "gpu": gpu}[sys.argv[1]]()
