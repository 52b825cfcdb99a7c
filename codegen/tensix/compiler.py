"""A kernel as ELF files, one for each processor that a launch uses, with what the host must know to run them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from functools import cache
from typing import Any

from corelane.codegen.llvm import builder as llvm
from corelane.codegen.llvm.stamps import Track
from corelane.codegen.tensix import chips, multicasts, softfloat
from corelane.codegen.tensix.bitcasts import expand_bitcasts
from corelane.codegen.tensix.coroutines import Host, PipingHost
from corelane.codegen.tensix.elf import Relocatable
from corelane.codegen.tensix.layout import Memory, Paging, tensor_paging
from corelane.codegen.tensix.locks import lock_atomics
from corelane.codegen.tensix.matmuls import MatmulPlanner
from corelane.codegen.tensix.mover import Mover
from corelane.codegen.tensix.pipes import Pipework, PipingMover, ends_in
from corelane.codegen.tensix.processor import TRIPLE, Processor, Shared
from corelane.codegen.tensix.readers import split_readers
from corelane.codegen.tensix.shards import with_own_shards, with_shard_fences
from corelane.codegen.tensix.stamps import tracks_of
from corelane.codegen.tensix.steps import Fence
from corelane.codegen.tensix.threads import Math, Pack, Unpack
from corelane.dataflow import ir
from corelane.dataflow.analysis import effects, occupancy
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.errors import ArgumentError, CapacityError, CompileError, Span
from corelane.dataflow.ir import walk
from corelane.dataflow.machine.cost import FIDELITIES
from corelane.dataflow.passes.manager import Pass, run_passes
from corelane.dataflow.passes.marks import note_origins
from corelane.dataflow.passes.shared_loads import expand_shared_loads
from corelane.dataflow.passes.tensor_routing import SERVER, AliasContext, route_tensors

_FIDELITIES = {**FIDELITIES, **{str(n): n for n in FIDELITIES.values()}, "float32": 0}
_MOVERS = (chips.BRISC, chips.NCRISC)
_DEFAULT_FIDELITY = 3  # a fourth pass adds little, and sets off the matrix unit's erratum far more often


@dataclass
class Binaries(AliasContext):
    chip: chips.Chip
    phases: int  # the matrix unit's fidelity
    rounded: Span | None = None  # the first product whose float32 operands lose bits unasked
    facts: dict[str, Any] = field(default_factory=dict)
    as_run: ir.Kernel | None = None  # if it takes time stamps: the kernel whose statements they name
    tracks: list[list[Track]] = field(default_factory=list)


def spans(kernel: ir.Kernel) -> list[Span]:
    """Code is cached without positions, so it names a place by its number in this list."""
    return [kernel.span, *(s.span for launch in kernel.launches for s in walk.launch_statements(launch))]


def bind_shards(kernel: ir.Kernel, context: Binaries) -> ir.Kernel | None:
    return with_own_shards(kernel, context.aliased)


def check_support(kernel: ir.Kernel, context: Binaries) -> None:
    chip = context.chip
    for launch in kernel.launches:
        if launch.grid[0] > chip.grid[0] or launch.grid[1] > chip.grid[1]:
            raise CapacityError(
                f"a {launch.grid[0]} x {launch.grid[1]} grid does not fit a {chip.title}, "
                f"which has {chip.grid[0]} x {chip.grid[1]} cores",
                kernel.span,
            )
        for semaphore in launch.semaphores:
            if not -(1 << 31) <= semaphore.initial < 1 << 31:
                message = f"a semaphore on {chip.title} has 32 bits, which cannot hold {semaphore.initial}"
                raise CompileError(message, semaphore.span)
        piping = [program for program in launch.programs if ends_in(program.body)]
        if len(piping) > len(_MOVERS):
            raise CompileError(
                f"two programs of a {chip.title} core can use pipes, and `{piping[2].name}` is a third",
                piping[2].span,
                "Merge two of the data-movement programs.",
            )


def plan_steps(kernel: ir.Kernel, context: Binaries) -> ir.Kernel:
    """Tiling and instruction selection for the compute program: its arithmetic on blocks becomes `steps`."""

    def planned(launch: ir.Launch, program: ir.Program) -> ir.Body:
        if program.role != "compute":
            return program.body
        facts = Facts.at_start(kernel, launch.grid, program.body, chips.LARGEST_SIZE)
        planner = MatmulPlanner(facts, program.body, context.phases, bool(context.chip.coprocessor.accumulation))
        body = planner.planned(program.body)
        context.notes += planner.notes
        context.rounded = context.rounded or planner.rounded
        return with_shard_fences(body, effects.written(program.body), context.aliased)

    return walk.with_programs(kernel, planned)


PASSES: tuple[Pass[Binaries], ...] = (
    bind_shards,
    check_support,
    expand_bitcasts,
    lock_atomics,
    route_tensors,
    split_readers,
    expand_shared_loads,
    plan_steps,
)


def keep_programs(kernel: ir.Kernel, context: Binaries) -> None:
    context.as_run = kernel


_PROGRAMS_MADE = PASSES.index(split_readers) + 1
_STAMPED_PASSES = (*PASSES[:_PROGRAMS_MADE], keep_programs, note_origins, *PASSES[_PROGRAMS_MADE:])


def phases_of(kernel: ir.Kernel, options: Mapping[str, Any]) -> int:
    fidelity = options.get("fidelity", _DEFAULT_FIDELITY)
    if str(fidelity).lower() not in _FIDELITIES:
        raise ArgumentError(f"there is no fidelity {fidelity!r}", kernel.span, 'Use 1, 2, 3, 4 or "float32".')
    return _FIDELITIES[str(fidelity).lower()]


def planned_kernel(kernel: ir.Kernel, chip: chips.Chip, options: Mapping[str, Any]) -> ir.Kernel:
    """With all the blocks that its code would have, for counting them without making that code."""
    return _unfenced(run_passes(kernel, PASSES, Binaries(chip, phases_of(kernel, options), aliased=frozenset())))


def compile_kernel(
    kernel: ir.Kernel,
    chip: chips.Chip,
    aliased: frozenset[str],
    options: Mapping[str, Any],
    listings: bool,
    given: Sequence[Paging | None] = (),
    stamped: bool = False,
) -> Binaries:
    """The tensors that are on the chip already have their paging `given`."""
    places = {span: number for number, span in reversed(list(enumerate(spans(kernel))))}
    declared = frozenset(semaphore for launch in kernel.launches for semaphore in launch.semaphores)
    result = Binaries(chip, phases_of(kernel, options), aliased=aliased, listings=listings)
    kernel = run_passes(kernel, _STAMPED_PASSES if stamped else PASSES, result)
    paging, rounded = tensor_paging(kernel, aliased, given), result.rounded and places.get(result.rounded, 0)
    tensors = [(astuple(paging[tensor].layout), paging[tensor].padding) for tensor in kernel.tensors]
    result.facts = {"tensors": tensors, "launches": [], "rounded": rounded}
    for number, (launch, counted) in enumerate(zip(kernel.launches, _unfenced(kernel).launches, strict=True)):
        memory = Memory(kernel, launch, chip, Pipework(launch).nbytes, occupancy.holders(kernel, counted))
        shared = Shared(kernel, launch, paging, memory, declared, tracks=tracks_of(launch) if stamped else None)
        result.tracks.append(shared.tracks or [])
        processors = list(_movers(shared))
        result.notes += multicasts.notes(shared.routes)
        for program in (program for program in launch.programs if program.role == "compute"):
            threads = ((Unpack, chips.UNPACK), (Math, chips.MATH), (Pack, chips.PACK))
            processors += [(program, kind(shared, chip.harts[hart], program.body)) for kind, hart in threads]
        stem = f"{number}." if len(kernel.launches) > 1 else ""
        modules = [processor.generate() for _, processor in processors]
        objects = []
        for (program, processor), module in zip(processors, modules, strict=True):
            name = stem + processor.hart.name
            size, base, stack = _emit(module, processor.hart, shared.memory, name, result.files, listings)
            objects.append((processor.hart.number, f"{name}.o", base, stack))
            result.notes.append(f"{name} runs `{program.name}`: {size:,} bytes of code")
        shared.memory.check_capacity()
        result.notes.append(f"{shared.memory.end:,} of {chip.l1_bytes:,} bytes of L1 are in use")
        harts = [(p.hart.number, program.name, f"{stem}{p.hart.name}.elf") for program, p in processors]
        sites = [{**site, "place": places.get(span, 0)} for span, site in shared.sites]
        end, initial = shared.memory.control_end, list(shared.memory.initial.items())
        facts: dict[str, Any] = {
            "harts": harts,
            "objects": objects,
            "control_end": end,
            "initial": initial,
            "sites": sites,
        }
        facts["guest"] = memory.guest and memory.guest.start
        result.facts["launches"].append({**facts, "traffic": memory.traffic, "end": memory.end})
    return result


def _unfenced(kernel: ir.Kernel) -> ir.Kernel:
    """For counting memory: a fence may name a block that never leaves Dst."""

    def without(body: ir.Body) -> ir.Body:
        return tuple(walk.with_bodies(s, without) for s in body if not isinstance(s, Fence))

    return walk.with_programs(kernel, lambda _, program: without(program.body))


def _reads(program: ir.Program) -> bool:
    return bool(effects.tensors(effects.read(program.body)))


def movers_by_network(launch: ir.Launch) -> list[list[ir.Program]]:
    """Each has a NoC to itself. Reads do best on NoC 0, and writes on NoC 1. Further programs follow, as guests."""
    programs = [program for program in launch.programs if program.role == "datamovement"]
    programs.sort(key=lambda program: not _reads(program))
    hosts = sorted(programs, key=lambda program: (not ends_in(program.body), program.name.endswith(SERVER)))[:2]
    guests = [program for program in programs if program not in hosts]
    networks = [[program] for program in programs if program in hosts]
    for n, guest in enumerate(guests):
        networks[0 if _reads(guest) and not _reads(networks[1][0]) else 1 - n % 2].append(guest)
    return networks


def _movers(shared: Shared) -> Iterator[tuple[ir.Program, Processor]]:
    for network, (host, *guests) in enumerate(movers_by_network(shared.launch)):
        hart, piping = shared.memory.chip.harts[_MOVERS[network]], bool(ends_in(host.body))
        shared.routes |= multicasts.routes(shared.kernel, shared.launch, [host, *guests])
        if guests:
            yield host, (PipingHost if piping else Host)(shared, hart, [host, *guests], network)
        else:
            yield host, (PipingMover if piping else Mover)(shared, hart, host.body, network)


@cache
def _machine() -> Any:
    # The encodings of compressed instructions are Tensix's here, and our linker does not relax.
    options = {"reloc": "static", "codemodel": "small", "abiname": "ilp32"}
    return llvm.target_machine(TRIPLE, "generic-rv32", "+m,-c,-relax", opt=2, **options)


def _emit(
    module: llvm.Module, hart: chips.Hart, memory: Memory, name: str, files: dict[str, bytes], listings: bool
) -> tuple[int, int | None, int | None]:
    """The code's size. If it, or its stack, needs room among the blocks, where that is."""
    with llvm.LOCK:
        optimised = llvm.optimised(str(module), _machine(), level=2)
        listing = optimised.clone() if listings else None
        code = Relocatable(_machine().emit_object(optimised))
        if code.undefined:
            assert set(code.undefined) <= set(softfloat.DIVISIONS), code.undefined
            for function in code.undefined:
                softfloat.define_division(module, function)
            return _emit(module, hart, memory, name, files, listings)
        if listing:
            files[f"{name}.ll"] = str(listing).encode()
            files[f"{name}.s"] = _machine().emit_assembly(listing).encode()
    base = None if memory.guest or code.fits(hart) else memory.place(("code", hart), len(code.image))
    depth = code.stack_bytes
    is_private = depth < hart.private_bytes and not memory.guest
    stack = None if is_private else memory.place(("stack", hart), depth) + depth
    files[f"{name}.o"], files[f"{name}.elf"] = code.data, code.link(hart, base, stack)
    return len(code.image), base, stack
