"""`sim`, the package of TT-Lang's simulator in its source tree. Some programs import the language from it."""

from __future__ import annotations

from corelane.compat import gaps, ttl, ttnn
from corelane.compat.ttl.utils import assert_allclose

__all__ = ["dfb", "testing", "ttl", "ttnn", "ttnnsim", "typedefs"]
_WHY = "It has the language, and none of the simulator's own parts."
__getattr__ = gaps.absent(__name__, _WHY)


def _assert_close(tensor_a: ttnn.Tensor, tensor_b: ttnn.Tensor, rtol: float = 1e-5, atol: float = 1e-8) -> None:
    """The simulator's `assert_pcc` compares elements, and not their correlation."""
    assert_allclose(ttnn.to_torch(tensor_a), ttnn.to_torch(tensor_b), rtol, atol)


dfb = gaps.module(f"{__name__}.dfb", _WHY, Block=ttl.Block, DataflowBuffer=ttl.DataflowBuffer)
testing = gaps.module(f"{__name__}.testing", _WHY, assert_pcc=_assert_close)
ttnnsim = gaps.module(f"{__name__}.ttnnsim", _WHY, **{name: getattr(ttnn, name) for name in ttnn.__all__})
typedefs = gaps.module(f"{__name__}.typedefs", _WHY, Pipe=ttl.Pipe)
