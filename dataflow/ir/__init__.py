"""The IR: its nodes and types, and how they are built, walked, verified and printed. Start with `nodes`."""

from corelane.dataflow.ir.nodes import *  # noqa: F403
