"""Dataflow IR to PTX. `compiler` lists the passes, and `plan` decides where everything lives."""
