"""Dataflow IR to PTX. `plan` decides where everything lives, and `kernel` emits the code."""
