"""Space-time mapping: which core runs each block and when, chosen by search over a cost model."""
