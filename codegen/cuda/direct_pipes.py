"""Direct pipes: within a cluster, a message is one bulk copy from the sender's shared memory to the receiver's.

Both ends are awaited at once, so each can wait for the other:

| the receiver | the sender |
| --- | --- |
| posts its block's address in the sender's table | |
| | waits for that, clears it, and starts the copy |
| waits until the copy lands in its inbox, and then arrives at the sender's | |
| | waits for its inbox, since only that tells it that the block has been read |
"""

from __future__ import annotations

from corelane.codegen.cuda import bulk, network, ptx
from corelane.codegen.cuda.access import MemoryEmitter
from corelane.codegen.cuda.links import End
from corelane.codegen.cuda.storage import round_up
from corelane.codegen.llvm.builder import Value
from corelane.dataflow import ir
from corelane.dataflow.ir import walk

_POSTED = 1  # marks an address in a table, which starts as zeros


def exchange(team: MemoryEmitter, end: End) -> None:
    bulk.prepare(team)
    with network.each_core(team, end.cores if isinstance(end, ir.Send) else end.sender) as other:
        if isinstance(end, ir.Send):
            _send(team, end, other)
        else:
            _receive(team, end, other)


def _their_inbox(team: MemoryEmitter, end: End, other: Value) -> Value:
    """One program has each end of the pipe, on all cores."""
    ends = ((role, s) for role in team.plan.roles for s in walk.find(role.program.body, (ir.Send, ir.Receive)))
    role = next(role for role, s in ends if s.pipe is end.pipe and type(s) is not type(end))
    return team.in_shared(team.plan.inbox(role), other)


def _order(team: MemoryEmitter) -> None:
    """For data other than the message's own."""
    if team.plan.links.publishes:
        ptx.asm(team.f, "fence.acq_rel.cluster;")


def _receive(team: MemoryEmitter, end: ir.Receive, sender: Value) -> None:
    f, frame, inbox = team.f, team.frame, team.in_shared(team.plan.inbox(team.role))
    with f.when(team.leader):
        ptx.asm(f, f"mbarrier.arrive.expect_tx.shared.b64 _, [$0], {round_up(end.dst.nbytes, 16)};", inbox)
        _order(team)
        block = ptx.one(f, "i32", "mapa.shared::cluster.u32 $0, $1, $2;", team.base(end.dst.memory), frame.rank)
        entry = f.offset(team.in_shared(team.plan.tables[end.pipe, "posted"], sender), frame.rank, "i32")
        ptx.asm(f, "st.relaxed.cluster.shared::cluster.b32 [$0], $1;", entry, f.add(block, _POSTED))
    bulk.await_inbox(team, end)
    with f.when(team.leader):
        ptx.asm(f, "mbarrier.arrive.shared::cluster.b64 _, [$0];", _their_inbox(team, end, sender))
        _order(team)
    team.barrier()


def _send(team: MemoryEmitter, end: ir.Send, receiver: Value) -> None:
    f, posted = team.f, team.place("posted", "i32")
    entry = f.offset(team.in_shared(team.plan.tables[end.pipe, "posted"]), team.frame.rank_of(receiver), "i32")

    def is_posted() -> Value:
        f.store(address := ptx.one(f, "i32", "ld.relaxed.cluster.shared.b32 $0, [$1];", entry), posted)
        return f.compare("ne", address, 0)

    team.wait(end, is_posted, network.NEAR_PATIENCE, by_one_warp=True)
    with f.when(team.leader):
        ptx.asm(f, "st.relaxed.cluster.shared.b32 [$0], 0;", entry)
        _order(team)
        size, target = round_up(end.src.nbytes, 16), f.add(f.load("i32", posted), -_POSTED)
        text = f"cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [$0], [$1], {size}, [$2];"
        ptx.asm(f, text, target, team.base(end.src.memory), _their_inbox(team, end, receiver))
    bulk.await_inbox(team, end)
