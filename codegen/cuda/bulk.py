"""Copies of whole blocks, byte for byte, between shared and global memory."""

from __future__ import annotations

from corelane.codegen.cuda import ptx
from corelane.codegen.cuda.storage import round_up
from corelane.codegen.cuda.team import Team
from corelane.codegen.llvm.builder import Value
from corelane.dataflow import ir

# A proxy fence that names no memory is also a fence across the whole GPU, and takes as long as a copy.
FENCE_GLOBAL = "fence.proxy.async.global;"
STORED = f"cp.async.bulk.wait_group 0; {FENCE_GLOBAL}"


def prepare(team: Team) -> None:
    """Order all that the team has done before the bulk copies that its leader starts next."""
    if team.plan.architecture.tma:
        ptx.asm(team.f, f"fence.proxy.async.shared::cta; {FENCE_GLOBAL}")
    team.barrier()


def store(team: Team, source: Value, target: Value, nbytes: int) -> None:
    """It is over after STORED. Blocks have room up to the next multiple of 16 bytes."""
    with team.f.when(team.leader):
        text = f"cp.async.bulk.global.shared::cta.bulk_group [$0], [$1], {round_up(nbytes, 16)};"
        ptx.asm(team.f, f"{text} cp.async.bulk.commit_group;", target, source)


def load(team: Team, source: Value, target: Value, nbytes: int, barrier: Value) -> None:
    """The barrier's phase does not end before the data has come. The leader has yet to arrive there."""
    size = round_up(nbytes, 16)
    with team.f.when(team.leader):
        ptx.asm(team.f, f"mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$0], {size};", barrier)
        text = f"cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], {size}, [$2];"
        ptx.asm(team.f, text, target, source, barrier)


def await_inbox(team: Team, statement: ir.Stmt) -> None:
    """Until the next phase of the program's own barrier is over."""
    f, barrier = team.f, team.f.offset(team.frame.shared, team.plan.inbox(team.role))
    phase = f.load("i32", place := team.place("inbox phase", "i32"))
    f.store(f.binary("xor", phase, 1), place)
    text = "mbarrier.try_wait.parity.shared.b64 $0, [$1], $2;"
    team.wait(statement, lambda: ptx.one(f, "i1", text, barrier, phase), 32)


def by_threads(team: Team, source: Value, target: Value, nbytes: int) -> None:
    """A load on a GPU without bulk copies. It is over in each thread when this ends."""
    f = team.f
    with f.loop(f.mul(team.thread, 16), nbytes, 16 * team.threads, "i32") as at:
        ptx.asm(f, "cp.async.cg.shared.global [$0], [$1], 16;", f.offset(target, at), f.offset(source, at))
    ptx.asm(f, "cp.async.wait_all;")
