"""Internal: the pipeline, the cache, tensors, the interpreter and the launchers."""
