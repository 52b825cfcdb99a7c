"""Internal: the autotuner."""
