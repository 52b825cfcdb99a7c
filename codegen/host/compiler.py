"""A kernel to an object file."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from corelane.codegen.host.cpu import Cpu
from corelane.codegen.host.forwarding import ForwardedOutput, find_forwarded_outputs
from corelane.codegen.host.layout import LaunchLayout
from corelane.codegen.host.programs import ProgramCode, step_code
from corelane.codegen.host.records import aligned
from corelane.codegen.host.references import Reference, find_references
from corelane.codegen.host.scheduler import scheduler_module
from corelane.codegen.llvm import builder as llvm
from corelane.codegen.llvm.spaces import record_spaces
from corelane.dataflow import ir
from corelane.dataflow.passes.manager import Pass, PassContext, run_passes


@dataclass
class Built(PassContext):
    aliased: frozenset[str]
    cpu: Cpu
    references: list[dict[ir.Ring, Reference]] = field(default_factory=list)  # each list has an entry for each launch
    forwarded: list[dict[ir.Ring, ForwardedOutput]] = field(default_factory=list)
    launches: list[dict[str, Any]] = field(default_factory=list)  # what each needs of the workspace
    programs: list[list[ProgramCode]] = field(default_factory=list)


def elide_copies(kernel: ir.Kernel, built: Built) -> None:
    built.references = [find_references(launch, built.aliased, built.cpu, built.notes) for launch in kernel.launches]


def forward_outputs(kernel: ir.Kernel, built: Built) -> None:
    built.forwarded = [find_forwarded_outputs(launch, built.aliased, built.notes) for launch in kernel.launches]


PASSES: tuple[Pass[Built], ...] = (elide_copies, forward_outputs)


def _files(module: llvm.Module, cpu: Cpu, listings: bool) -> dict[str, bytes]:
    with llvm.LOCK, cpu.machine() as machine, llvm.optimised(str(module), machine, level=1) as optimised:
        files = {}
        if listings:
            files = {"ll": str(optimised).encode(), "s": machine.emit_assembly(optimised.clone()).encode()}
        return {**files, "o": machine.emit_object(optimised)}


def compile_kernel(
    kernel: ir.Kernel, aliased: frozenset[str], cpu: Cpu, listings: bool, emitter: type[ProgramCode] = ProgramCode
) -> Built:
    module, notes = llvm.Module(cpu.triple), [f"Code for {cpu.name}, with {8 * cpu.vector_bytes}-bit vectors."]
    kernel = run_passes(kernel, PASSES, built := Built(aliased, cpu, notes=notes, listings=listings))
    for number, rings in enumerate(zip(built.references, built.forwarded, strict=True)):
        layout = LaunchLayout(module, cpu, kernel, number, rings)
        built.programs.append(programs := [emitter(layout, program) for program in layout.launch.programs])
        step, records = step_code(layout, programs), [program.record for program in programs]
        sizes = {area: aligned(getattr(layout, area).size) for area in ("frame", "data", "scratch", "marks", "cache")}
        built.launches.append({"step": step.f.name, "programs": records, "isolated": layout.isolated, **sizes})
        notes += layout.notes
    record_spaces(kernel, module, notes)
    built.files |= _files(module, cpu, listings)
    return built


def compile_scheduler(cpu: Cpu) -> dict[str, bytes]:
    """Unoptimised, since it only keeps books, and the first kernel on a machine waits for it."""
    with llvm.LOCK, cpu.machine(0) as machine, llvm.optimised(str(scheduler_module(cpu)), machine, level=0) as module:
        return {"o": machine.emit_object(module)}
