"""Internal: pictures and reports of what a kernel does on a machine."""
