"""The passes that every kernel goes through, in order. A back end's own follow, in its `compiler.PASSES`."""

from __future__ import annotations

from corelane.dataflow.passes.bounds import guard_bounds
from corelane.dataflow.passes.dead_code import remove_dead_code
from corelane.dataflow.passes.formats import check_formats
from corelane.dataflow.passes.fusion import fuse_maps
from corelane.dataflow.passes.indices import simplify_indices
from corelane.dataflow.passes.legality import check_capacity, check_roles
from corelane.dataflow.passes.manager import MeshContext, Pass, PassContext
from corelane.dataflow.passes.scopes import assign_scopes, check_ownership, check_scopes
from corelane.dataflow.passes.shards import stage_shards
from corelane.dataflow.passes.unpacking import TargetContext, unpack_formats

TIDY: tuple[Pass[PassContext], ...] = (remove_dead_code, fuse_maps)

LEGALISE: tuple[Pass[MeshContext], ...] = (
    check_roles,
    check_scopes,
    *TIDY,
    check_formats,
    assign_scopes,
    check_ownership,
    check_capacity,
)
"""From a front end's IR to the kernel that is checked, timed and drawn, and that keys the cache."""

PREPARE: tuple[Pass[TargetContext], ...] = (guard_bounds, unpack_formats, stage_shards, simplify_indices)
"""From there to the kernel that a target is given."""
