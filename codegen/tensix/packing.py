"""Maps that store block floats. Only the packer can round a group, so each such store must end a step.

map j, i:                         map j, i:
  if ...: for k: ...        ->      if ...: for k: ...
  packed[i, j] = y                  scratch[i, j] = y
                                  map i, j: packed[i, j] = scratch[i, j]
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from corelane.codegen.tensix.lanes import Unsupported
from corelane.codegen.tensix.planning import StepPlanner, read
from corelane.dataflow import ir
from corelane.dataflow.analysis.accesses import stored_box
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import float32


class PackingPlanner(StepPlanner):
    def map(self, s: ir.Map) -> None:
        stores = [each for each in s.body if isinstance(each, ir.Store) and each.memory.dtype.is_packed]
        if not stores or 0 in s.shape:
            return super().map(s)
        if len(walk.find(s.body, ir.Store)) == 1:
            with suppress(Unsupported):
                return self._pack(s, stores[0])
        held = {store: self.scratch(float32, _box(s, store)[0].shape) for store in stores}
        plain = {old: ir.Store(held[old].memory, _box(s, old)[1], old.value, span=old.span) for old in stores}
        super().map(
            replace(s, body=tuple(plain.get(each, each) if isinstance(each, ir.Store) else each for each in s.body))
        )
        for store in stores:
            copy = replace(store, value=read(held[store], _box(s, store)[1], float32))
            self._pack(replace(s, body=(copy,)), copy)

    def _pack(self, s: ir.Map, store: ir.Store) -> None:
        """With its indices in the order of the block's axes, a group lies along one row of a face."""
        box, indices = _box(s, store)
        single = tuple(index for index in s.indices if index not in indices)
        ordered = replace(s, indices=(*single, *indices), shape=(1,) * len(single) + box.shape)
        self.out += self.nested(lambda: self._map_in_steps(ordered))


def _box(s: ir.Map, store: ir.Store) -> tuple[ir.Region, tuple[ir.Var, ...]]:
    found = stored_box(s, store)
    assert found is not None
    return found
