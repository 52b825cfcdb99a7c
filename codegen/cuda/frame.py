"""What a launch's code and the host agree on: its parameters, its workspace, and how it reports a failure."""

from __future__ import annotations

from dataclasses import dataclass

from corelane.codegen.cuda import ptx
from corelane.codegen.cuda.links import End
from corelane.codegen.cuda.plan import LaunchPlan
from corelane.codegen.cuda.storage import round_up
from corelane.codegen.llvm.builder import Function, Value, register_type
from corelane.dataflow import ir
from corelane.dataflow.ir import MAX_CORES, walk

# The status, in device memory, is a flag that the first failure sets, and then the address of a report in host memory.
# A report is 64-bit words: the kernel's number (written last; 0 means none), the site, the core, and a Check's values.
REPORT_VALUES = 13
LOG_BYTES = 16 << 20  # a Print appends words: its site, its core, and its values, each padded to a word
LOG_START = 16  # the workspace's first word counts the bytes of the log
ELEMENT_BYTES, PAIR_HEADER = 128, 64  # of a pipe's queue between two cores
CHANNEL_BYTES = 64  # a staged pipe's two counters between two cores, in a sector each


def sites(kernel: ir.Kernel) -> list[tuple[ir.Launch, ir.Program, ir.Stmt]]:
    """Code names a statement by its place in this list."""
    programs = [(launch, program) for launch in kernel.launches for program in launch.programs]
    return [(launch, program, s) for launch, program in programs for s in walk.statements(program.body)]


@dataclass
class Workspace:
    """Offsets in a launch's global scratch memory. The first `cleared` bytes start as zeros."""

    counters: dict[object, int]  # of semaphores and of transfers on pipes: 32 bytes a core
    pipes: dict[ir.Pipe, int]  # of a pipe's queues, or if it is staged, of its counters and short messages
    staging: dict[ir.Pipe, int]
    queue: int  # how many sends or receives between two cores may wait for their partners
    cleared: int
    log: int
    cores: int
    size: int


def workspace(plan: LaunchPlan) -> Workspace:
    prints = any(isinstance(s, ir.Print) for s in plan.statements)
    at, counters, pipes = LOG_START * prints, dict[object, int](), {}
    links, queued = plan.links, [pipe for pipe in plan.launch.pipes if pipe not in plan.links.staged]
    statements = ((role.program, s) for role in plan.roles for s in walk.statements(role.program.body))
    ends = [s.transfer or program for program, s in statements if isinstance(s, End) and s.pipe in queued]
    for counter in dict.fromkeys([*(each for each in plan.launch.semaphores if each not in links.near), *ends]):
        counters[counter] = at
        at += 32 * plan.cores
    pairs = plan.cores**2
    queue = max(4, min(64, (32 << 20) // (ELEMENT_BYTES * pairs * max(len(queued), 1))))
    for pipe in queued:
        pipes[pipe] = at
        at += pairs * (PAIR_HEADER + queue * ELEMENT_BYTES)
    channelled = {pipe: staged for pipe, staged in links.staged.items() if pipe not in plan.direct}
    for pipe, staged in channelled.items():
        pipes[pipe] = at
        at += plan.cores * staged.channels * (CHANNEL_BYTES + staged.depth * staged.short_bytes)
    cleared, at, staging = at, round_up(at + LOG_BYTES * prints, 256), {}
    for pipe, staged in channelled.items():
        staging[pipe] = at
        at += plan.cores * staged.channels * staged.depth * staged.slot_bytes
    return Workspace(counters, pipes, staging, queue, cleared, cleared * prints, at, at + plan.core_bytes * plan.cores)


class LaunchFrame:
    """A launch's parameters: the status, the kernel's number, the workspace, tensors, scalars, and tensor maps."""

    def __init__(self, function: Function, plan: LaunchPlan) -> None:
        f, kernel = function, plan.context.kernel
        self.layout = workspace(plan)
        self.sites = {statement: n for n, (_, _, statement) in enumerate(sites(kernel))}
        self.status, self.number, self.workspace = map(f.parameter, (ptx.GLOBAL, "i64", ptx.GLOBAL))
        self.tensors = {tensor: f.parameter(ptx.GLOBAL) for tensor in kernel.tensors}
        self.scalars = {var: self._scalar(f, var) for var in kernel.scalars}
        attributes = 'ptr | byval([128 x i8]) align 64 "nvvm.grid_constant"'
        self.maps = {boxes: f.parameter(attributes) for boxes in dict.fromkeys(plan.boxes.values())}
        self.shared = Value(ptx.SHARED, "@shared")
        block = f.op("i32", f"call range(i32 0, {MAX_CORES}) i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()")
        self._f, self._columns, self._cluster = f, plan.launch.grid[1], plan.cluster or (1, 2)
        height, width = self._cluster
        self.rank, self.core = f.binary("urem", block, height * width), block
        if height > 1 and width < self._columns:  # a cluster's blocks are consecutive
            tile, across = f.binary("udiv", block, height * width), self._columns // width
            row = f.add(f.mul(f.binary("udiv", tile, across), height), f.binary("udiv", self.rank, width))
            column = f.add(f.mul(f.binary("urem", tile, across), width), f.binary("urem", self.rank, width))
            self.core = f.add(f.mul(row, self._columns), column)
        self.thread = ptx.special(f, "tid.x")
        f.module.declarations["core"] = "declare i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()"
        self.lane = f.binary("and", self.thread, 31)
        # The shuffle tells ptxas that a warp's number is the same in all its lanes.
        self.warp = f.binary("and", ptx.shuffle(f, "idx", f.binary("lshr", self.thread, 5), 0), 31)

    def rank_of(self, core: Value) -> Value:
        """A core's place in its cluster."""
        f, (height, width) = self._f, self._cluster
        row = f.binary("urem", f.binary("udiv", core, self._columns), height)
        return f.add(f.mul(row, width), f.binary("urem", core, width))

    @staticmethod
    def _scalar(f: Function, var: ir.Var) -> Value:
        """Each comes as the low bytes of a word."""
        bits = ptx.resized(f, f.parameter("i64"), f"i{var.dtype.bits}")
        return ptx.from_bits(f, bits, register_type(var.dtype))
