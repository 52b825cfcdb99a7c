"""An operation that is called again goes straight to its launch, unless anything about the call has changed."""

import numpy as np
import pytest
import torch

import corelane as cl
from corelane import ops
from corelane.ops import products
from corelane.ops.flash_attention import attention_kernel
from corelane.runtime.dispatch.replays import Replayer
from corelane.runtime.driver.session import Settings, session


@pytest.mark.parametrize("convert", [lambda x: x, torch.Tensor.numpy], ids=["torch", "numpy"])
def test_a_replayed_operation_follows_its_arguments(convert, monkeypatch):
    def agrees(x, weight, **keywords):
        got = ops.linear(convert(x), convert(weight), **keywords)
        wanted = (x @ weight.T).relu() if keywords.get("activation") else x @ weight.T
        return type(got) is type(convert(x)) and np.array_equal(got, wanted)

    def operands():
        return torch.randint(-4, 5, (2, 5, 8)).float(), torch.randint(-4, 5, (8, 8)).float()

    with session(defaults=Settings()):
        assert all(agrees(*operands(), activation="relu") for _ in range(40))
        with monkeypatch.context() as patch:
            patch.delattr(products, "affine")
            assert agrees(*operands(), activation="relu")
        x, weight = operands()
        assert agrees(x, weight) and agrees(x, weight, activation=None) and agrees(x[:, :3], weight, activation="relu")
        assert all(agrees(x.transpose(0, 1) + n, weight, activation="relu") for n in range(40))  # these need a copy
        with pytest.raises(cl.ArgumentError, match="one type"):
            ops.linear(convert(x), convert(weight.double()), activation="relu")


@pytest.mark.parametrize("convert", [lambda x: x, torch.Tensor.numpy], ids=["torch", "numpy"])
def test_a_replay_allocates_the_kernels_temporaries_afresh(convert):
    calls = []

    def split(q, k, v):
        calls.append(None)
        return attention_kernel(q, k, v, None, "float32", "float32", False, 0.25, 16, 16, None, True, 3)

    replayer = Replayer(split)
    with session(defaults=Settings()):
        for _ in range(20):
            tensors = torch.randn(1, 2, 4, 16), torch.randn(1, 2, 70, 16), torch.randn(1, 2, 70, 16)
            got = replayer.run(tuple(map(convert, tensors)))
            want = torch.nn.functional.scaled_dot_product_attention(*tensors)
            torch.testing.assert_close(torch.as_tensor(got), want)
    assert len(calls) < 5
