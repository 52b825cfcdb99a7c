"""The assertions, which are the same in both dialects."""

from corelane.compat import gaps
from corelane.compat.ttlang.utils.correctness import assert_allclose, assert_pcc, assert_with_ulp

__all__ = ["assert_allclose", "assert_pcc", "assert_with_ulp"]
__getattr__ = gaps.absent(__name__)
