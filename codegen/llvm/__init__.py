"""What every target shares: writing LLVM IR, and lowering expressions and maths functions to it."""
