"""The helpers that TT-Lang programs import."""

from corelane.compat import gaps
from corelane.compat.ttl.utils.correctness import assert_allclose, assert_pcc, assert_with_ulp

__all__ = ["assert_allclose", "assert_pcc", "assert_with_ulp"]
__getattr__ = gaps.absent(__name__)
