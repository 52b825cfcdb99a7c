"""A kernel as a PTX module with one entry for each launch, and the facts that launching them takes."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise
from typing import Any

from corelane.codegen.cuda import advice, conversions, forwarding, loops, masks, overlap, parallelising, ptx, rings
from corelane.codegen.cuda.access import MemoryEmitter
from corelane.codegen.cuda.frame import LaunchFrame, sites, workspace
from corelane.codegen.cuda.plan import Context, LaunchPlan, Role
from corelane.codegen.cuda.program import ProgramEmitter
from corelane.codegen.llvm import builder as llvm
from corelane.dataflow import ir
from corelane.dataflow.ir import walk
from corelane.dataflow.passes.manager import Pass, PassContext, run_passes

TRIPLE = "nvptx64-nvidia-cuda"
Emitter = Callable[[MemoryEmitter], ProgramEmitter]
_CLUSTER_BARRIER = "barrier.cluster.arrive; barrier.cluster.wait;"


@dataclass
class PtxModule(PassContext):
    context: Context
    plans: list[LaunchPlan] = field(default_factory=list)
    launches: list[dict[str, Any]] = field(default_factory=list)


def forward_loads(kernel: ir.Kernel, code: PtxModule) -> ir.Kernel:
    launches = (forwarding.forwarded(kernel, each, code.context.aliased, code.notes.append) for each in kernel.launches)
    return replace(kernel, launches=tuple(launches))


def parallelise_loops(kernel: ir.Kernel, code: PtxModule) -> ir.Kernel:
    def body(launch: ir.Launch, program: ir.Program) -> ir.Body:
        aliased, written = code.context.aliased, walk.written_tensors(launch)
        volatile = {tensor for tensor in kernel.tensors if tensor in written or tensor.name in aliased}
        return parallelising.parallelised(program, aliased, volatile) if program.role == "compute" else program.body

    return walk.with_programs(kernel, body)


def convert_layouts(kernel: ir.Kernel, code: PtxModule) -> ir.Kernel:
    def body(launch: ir.Launch, program: ir.Program) -> ir.Body:
        def in_registers() -> set[ir.Buffer]:
            return {buffer for role in LaunchPlan(code.context, launch).roles for buffer in role.fragments.registers}

        return conversions.converted(program.body, in_registers, code.notes)

    return walk.with_programs(kernel, body)


def plan_launches(kernel: ir.Kernel, code: PtxModule) -> None:
    code.plans = [LaunchPlan(code.context, launch) for launch in kernel.launches]


def pipeline_loops(kernel: ir.Kernel, code: PtxModule) -> ir.Kernel:
    for plan in code.plans:
        for role in plan.roles:
            overlap.pipeline(plan, role)
    bodies = {(plan.launch, role.program): role.body for plan in code.plans for role in plan.roles}
    return walk.with_programs(kernel, lambda launch, program: bodies[launch, program])


PASSES: tuple[Pass[PtxModule], ...] = (
    forward_loads,
    parallelise_loops,
    loops.unroll_loops,
    masks.fold_masks,
    convert_layouts,
    plan_launches,
    pipeline_loops,
)


@cache
def _machine(architecture: str, vector_atomics: bool) -> Any:
    return llvm.target_machine(TRIPLE, architecture, "+ptx81" if vector_atomics else "+ptx80")


def generate(context: Context, listings: bool = False) -> PtxModule:
    run_passes(context.kernel, PASSES, code := PtxModule(context, listings=listings))
    emit_module(code, ProgramEmitter)
    return code


def emit_module(code: PtxModule, emitter: Emitter) -> None:
    context, module = code.context, llvm.Module(TRIPLE)
    machine = _machine(context.architecture.name, context.architecture.vector_atomics)
    module.lines.append(f'target datalayout = "{machine.target_data}"')
    module.lines += ["@shared = external addrspace(3) global [0 x i8], align 1024", *ptx.ATTRIBUTES]
    stem = "".join(c if c.isascii() and c.isalnum() else "_" for c in context.kernel.name)
    early = [False, *(_may_start_early(*pair) for pair in pairwise(code.plans)), False]
    for n, plan in enumerate(code.plans):
        code.launches.append(_entry(module, f"corelane_{stem}_{n}", plan, emitter, *early[n : n + 2]))
        roles = ", ".join(f"{role.threads} for `{role.program.name}`" for role in plan.roles)
        blocks = f"{plan.cores} blocks for {context.architecture.name}"
        blocks += f", {plan.blocks} to a multiprocessor" * (plan.blocks > 1)
        code.notes.append(f"{blocks}, with {plan.shared_bytes:,} bytes of shared memory and these threads: {roles}")
        code.notes += dict.fromkeys(plan.notes)
        code.launches[-1]["slow"] = _warnings(plan)
    text = str(module)
    with llvm.LOCK:
        code.files["ptx"] = machine.emit_assembly(llvm.optimised(text, machine, level=2)).encode()
    code.files |= {"ll": text.encode()} if code.listings else {}


def _is_cooperative(plan: LaunchPlan) -> bool:
    waits = any(isinstance(s, ir.SemaphoreWait | ir.Send | ir.Receive | ir.While) for s in plan.statements)
    # A `while` may be polling a tensor that another core writes.
    polls = any(isinstance(s, ir.While) for s in plan.statements) and plan.cores <= plan.architecture.multiprocessors
    return ((plan.communicates and waits) or polls) and not plan.links.cluster


def _may_start_early(*plans: LaunchPlan) -> bool:
    """Whether the second launch's blocks may be placed while the first still runs: a programmatic dependent launch."""
    return all(plan.architecture.clusters and not workspace(plan).size and not _is_cooperative(plan) for plan in plans)


def _entry(
    module: llvm.Module, name: str, plan: LaunchPlan, emitter: Emitter, is_early: bool, next_is_early: bool
) -> dict[str, Any]:
    attributes = f'convergent nounwind "nvvm.maxntid"="{plan.threads}" "nvvm.minctasm"="{plan.blocks}"'
    in_cluster = plan.cluster is not None
    attributes += f' "nvvm.cluster_dim"="{math.prod(plan.cluster or ())},1,1"' * in_cluster
    f = module.function(name, [], prefix="ptx_kernel", suffix=attributes)
    frame = LaunchFrame(f, plan)
    with f.when(f.compare("eq", frame.warp, plan.threads // 32 - 1)):
        for descriptor in frame.maps.values():
            ptx.asm(f, "prefetch.tensormap [$0];", descriptor)
    if is_early:
        ptx.asm(f, "griddepcontrol.wait;")
    if next_is_early:
        ptx.asm(f, "griddepcontrol.launch_dependents;")
    rings.initialise(f, plan, frame)
    end = f.fresh("end")
    if in_cluster:  # a block's memory can be written only after it has started, and until it ends
        ptx.asm(f, _CLUSTER_BARRIER)

    def run(roles: list[Role]) -> None:
        for role in roles:
            with f.when(f.compare("ult", f.binary("sub", frame.warp, role.first // 32), role.threads // 32)):
                emitter(MemoryEmitter(f, plan, frame, role)).emit()
                f.jump(end)

    if plan.registers and plan.compute:
        for computes in f.branches(f.compare("ult", frame.warp, plan.compute.threads // 32)):
            ptx.asm(f, f"setmaxnreg.{'inc' if computes else 'dec'}.sync.aligned.u32 {plan.registers[not computes]};")
            run([plan.compute] if computes else plan.movers)
    else:
        run(plan.roles)
    f.place(end)
    if in_cluster:
        ptx.asm(f, _CLUSTER_BARRIER)
    f.emit("ret void")
    return _facts(name, plan, frame) | {"early": is_early}


def _warnings(plan: LaunchPlan) -> list[tuple[int | None, str]]:
    """Code is cached without its lines, so each names the site of a statement."""
    places = {statement.span: n for n, (_, _, statement) in enumerate(sites(plan.context.kernel))}
    paths = advice.slow_paths(plan, max(math.prod(launch.grid) for launch in plan.context.kernel.launches))
    return [(places.get(span) if span else None, text) for span, text in paths]


def _facts(name: str, plan: LaunchPlan, frame: LaunchFrame) -> dict[str, Any]:
    tensors, (computing, moving) = plan.context.kernel.tensors, plan.registers or (0, 0)
    return {
        "name": name,
        "cores": plan.cores,
        "threads": plan.threads,
        "shared": plan.shared_bytes,
        "registers": computing * (plan.threads - 128) + moving * 128,
        "cooperative": _is_cooperative(plan),
        "workspace": frame.layout.size,
        "cleared": frame.layout.cleared,
        "log": frame.layout.log,
        "maps": [[tensors.index(b.tensor), b.axes, b.box, b.swizzle, b.folded] for b in frame.maps],
    }
