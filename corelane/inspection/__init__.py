"""Internal: what can be learnt of a call without launching it."""
