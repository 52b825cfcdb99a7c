"""Small models of transformers, with random weights, against eager torch. Their sizes agree, so they share kernels."""

import pytest
import torch

from corelane.pytorch import report

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = {**SIZES, "vocab_size": 32, "num_key_value_heads": 1}
T5 = {"vocab_size": 32, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
MODELS = {  # the class, its settings, its norm, and how many linear layers, norms and attentions it calls
    "Llama": ("LlamaForCausalLM", DECODER, "rms_norm", (8, 3, 1)),
    "Qwen2": ("Qwen2ForCausalLM", DECODER, "rms_norm", (8, 3, 1)),
    "Bert": ("BertForMaskedLM", {**SIZES, "vocab_size": 32}, "layer_norm", (8, 4, 1)),
    "ViT": ("ViTForImageClassification", {**SIZES, "image_size": 12, "patch_size": 4}, "layer_norm", (7, 3, 1)),
    "T5": ("T5ForConditionalGeneration", T5, "rms_norm", (17, 7, 3)),
}
OURS = {"linear", "addmm", "matmul", "bmm", "mm", "softmax", "attention", "scaled_dot_product_attention"}
OURS |= {"layer_norm", "rms_norm", "rsqrt"}


def inputs_for(name, device):
    if name == "ViT":
        return {"pixel_values": torch.randn(2, 3, 12, 12, device=device)}
    tokens, mask = torch.randint(32, (2, 10), device=device), torch.ones(2, 10, dtype=torch.long, device=device)
    mask[0, 7:] = 0
    decoding = {"decoder_input_ids": tokens.flip(1)} if name == "T5" else {}
    return {"input_ids": tokens, "attention_mask": mask, **decoding}


@pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_model_matches_eager_torch_on_our_kernels(name, device):
    torch.manual_seed(0)
    torch.compiler.reset()
    kind, settings, norm, counts = MODELS[name]
    model = getattr(transformers, kind)(getattr(transformers, f"{name}Config")(**settings)).eval().to(device)
    for parameter in model.parameters():  # as they are made, biases are all 0 and the weights of norms 1
        parameter.normal_(std=0.2 if parameter.ndim > 1 else 1)
    compiled = torch.compile(model, backend="corelane")

    def compare():
        inputs = inputs_for(name, device)
        torch.testing.assert_close(compiled(**inputs).logits, model(**inputs).logits, rtol=2e-4, atol=2e-4)

    for _ in range(3):  # the launches are recorded, and then replayed
        compare()
    with report() as counted:
        compare()
    rows = [line.split() for line in str(counted).splitlines()[1:-1]]
    ours = {row[0]: int(row[2]) for row in rows if row[1] == "Corelane"}
    assert not OURS & {row[0] for row in rows if row[1] != "Corelane"}, counted
    # A model may spell its attention as two products and a softmax.
    attentions = ours.get("attention", 0) + min(ours.get("softmax", 0), ours.get("matmul", 0) // 2)
    assert (ours["linear"], ours[norm], attentions) == counts, counted
