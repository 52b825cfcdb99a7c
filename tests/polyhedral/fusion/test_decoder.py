"""examples/decoder.py, against transformers' own Llama."""

import numpy as np
import pytest
import torch
from gpu import also_built, cuda_by_default
from transformers import LlamaConfig, LlamaForCausalLM
from wormhole_harness import TARGET, error, example, needs_libttsim

import corelane as cl

pytestmark = pytest.mark.slow
TOKENS = torch.tensor([5, 90, 17, 17, 3, 44])


def small(dtype=torch.float32):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 320, "num_attention_heads": 4, "num_key_value_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=100, num_hidden_layers=3, initializer_range=0.1, **sizes)).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight += torch.randn_like(weight) / 4 * ("norm" in name)
        want = model(TOKENS[None]).logits[0]
    return model.to(dtype), want


def logits(model, count=6, **settings):
    names = example("decoder")
    decoder = names["Decoder"](model, len(TOKENS), names["decode"].using(**settings))
    for cache in decoder.cache:
        cache.fill_(np.nan)
    return decoder, torch.stack([decoder(TOKENS[n : n + 1], n) for n in range(count)]).float()


@pytest.mark.parametrize(
    "settings", [{}, {"mesh": "n150"}, {"mesh": "h100", "mapping": {"fuse": True}}, {"mapping": {"fuse": False}}]
)
def test_a_growing_sequence_is_one_proved_launch(settings):
    model, want = small()
    decoder, got = logits(model, **settings)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)
    arguments = decoder.arguments(TOKENS[:1], 3)
    compiled = decoder.step.lower(*arguments).compiled
    assert len(compiled.kernel.launches) == (30 if settings == {"mapping": {"fuse": False}} else 1)
    assert len(decoder.step._variants.compiled) == len(compiled._executables) == 1
    assert cl.check(decoder.step, *arguments).status == "proved"
    with pytest.raises(cl.DeviceError, match="the cache is full"):
        decoder(TOKENS[:1], len(TOKENS))


@needs_libttsim
def test_on_the_chip():
    model, want = small(torch.bfloat16)
    assert error(logits(model, 2, target=TARGET)[1], want[:2]) < 3e-2


def test_on_cuda():
    model, want = small(torch.bfloat16)
    with cuda_by_default("native"), also_built() as launched:
        assert error(logits(model, mapping={"fuse": True})[1], want) < 3e-2 and launched
