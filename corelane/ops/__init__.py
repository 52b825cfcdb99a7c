"""The operations of a transformer, as tile programs for any shape. They take and return NumPy or torch tensors."""

from corelane.ops.flash_attention import attention
from corelane.ops.pointwise import embedding, gelu
from corelane.ops.products import linear, matmul
from corelane.ops.rows import layer_norm, rms_norm, softmax

__all__ = ["attention", "embedding", "gelu", "layer_norm", "linear", "matmul", "rms_norm", "softmax"]
