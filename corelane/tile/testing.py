"""Checks for tests of tile programs."""

from __future__ import annotations

import random
import sys
from typing import Any

import numpy as np


def set_random_seed(seed: int = 42) -> None:
    """Seed Python, NumPy, and torch if it is in use."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def torch_assert_close(
    tensor_a: Any,
    tensor_b: Any,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
    verbose: bool = False,
    equal_nan: bool = True,
    check_dtype: bool = True,
    **ignored: object,
) -> None:
    """Like `torch.testing.assert_close`, but a share of the elements may be wrong. Types may differ."""
    import torch

    if tensor_a.shape != tensor_b.shape:
        raise AssertionError(f"the shapes differ: {tuple(tensor_a.shape)} and {tuple(tensor_b.shape)}")
    found, wanted = tensor_a.detach().double(), tensor_b.detach().to(tensor_a.device).double()
    wrong = ~torch.isclose(found, wanted, rtol=rtol, atol=atol, equal_nan=equal_nan)
    if (count := int(wrong.sum())) > int(wrong.numel() * max_mismatched_ratio):
        first = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{count} of {wrong.numel()} elements differ by more than atol={atol} and rtol={rtol}; "
            f"the first is at {first}: {found[first].item()} against {wanted[first].item()}"
        )
