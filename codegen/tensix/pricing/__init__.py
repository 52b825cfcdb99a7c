"""What this back end's code for a kernel costs, for the timing model. It is worked out from that code, without LLVM."""

from corelane.codegen.tensix.pricing.prices import TensixCode

__all__ = ["TensixCode"]
