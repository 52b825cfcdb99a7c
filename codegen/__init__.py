"""Internal: dataflow IR to machine code. The only place that knows LLVM."""
