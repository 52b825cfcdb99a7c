"""The IR: what a kernel is between a front end and a target.

Expressions and regions compare by structure. Declarations and statements compare by identity, so they can key a
dict. Names are unique in a kernel, except that programs may each have a variable of the same name.
Indices, sizes, core coordinates and semaphore values are int64.

A core's own shard of a tensor that lies in local memory counts as a local region where `sharding.in_place` says so.

A memory may be packed: its type is then a `Format`, which no value has. Loads and stores use its `computed` type.
Transfers move whole groups, as they are. Only a Map writes to it otherwise, by one Store that fills whole groups,
which are rounded together.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import ClassVar, Literal, TypeAlias

from corelane.dataflow.errors import NOWHERE, Span
from corelane.dataflow.ir.dtypes import DType, int64

MAX_CORES = 4096  # of a grid

# Expressions. They have no side effects. Make them with `expressions`, which folds constants and checks types.


@dataclass(frozen=True, slots=True)
class Const:
    value: bool | int | float
    dtype: DType


@dataclass(frozen=True, slots=True)
class Var:
    """A kernel's scalar parameter, or a program's variable, which starts at zero."""

    name: str
    dtype: DType = int64


@dataclass(frozen=True, slots=True)
class CoreIndex:
    """This core's row (axis 0) or column (axis 1)."""

    axis: int
    dtype: ClassVar[DType] = int64


@dataclass(frozen=True, slots=True)
class SlotNumber:
    """How many blocks went through the ring before this slot's. It lies at position `number % depth`."""

    slot: Slot
    dtype: ClassVar[DType] = int64


@dataclass(frozen=True, slots=True)
class Op:
    """A row of `operations.OPERATIONS`, applied."""

    name: str
    args: tuple[Expr, ...]
    dtype: DType


@dataclass(frozen=True, slots=True)
class Where:
    """A choice. A target may evaluate both sides, but a bad index counts only on the chosen one."""

    condition: Expr
    then: Expr
    otherwise: Expr
    dtype: DType


@dataclass(frozen=True, slots=True)
class Cast:
    """To a float: nearest, ties to even; a narrow float is reached through float32, and overflows to its `ceiling`.
    Float to integer: truncate and saturate, with NaN giving 0. Integer to integer: wrap. To bool: `!= 0`. With
    `bitwise`, the bits are kept."""

    value: Expr
    dtype: DType
    bitwise: bool = False


@dataclass(frozen=True, slots=True)
class Load:
    """One element. With a `pad`, an index out of range gives that value; without, the target need not check."""

    memory: Memory
    indices: tuple[Expr, ...]
    pad: Const | None = None
    span: Span = field(default=NOWHERE, kw_only=True, compare=False)  # of its subscript, if that is not its statement's

    @property
    def dtype(self) -> DType:
        return self.memory.dtype.computed


Expr: TypeAlias = Const | Var | CoreIndex | SlotNumber | Op | Where | Cast | Load

# Declarations.


@dataclass(frozen=True, slots=True, eq=False)
class Named:
    name: str
    span: Span = field(default=NOWHERE, kw_only=True)


@dataclass(frozen=True, slots=True)
class Placement:
    """Which axis of a tensor is split over the grid's rows, and which over its columns. None replicates."""

    rows: int | None = None
    columns: int | None = None
    line: bool = False  # both name one axis, which is split over all the cores at once and not over rows first


@dataclass(frozen=True, slots=True, eq=False)
class Tensor(Named):
    """An argument in main memory. Each size and stride (in elements) is a Const or one of the kernel's scalars."""

    dtype: DType
    shape: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    placement: Placement | None = None  # None: every core reaches all of it
    overlapping: bool = False  # several cores may write the same elements, and any of them may win
    temporary: bool = False  # it holds nothing before the kernel, and nobody reads it afterwards


@dataclass(frozen=True, slots=True, eq=False)
class Buffer(Named):
    """Scratch memory of one program on one core. It starts undefined."""

    dtype: DType
    shape: tuple[int, ...]
    space: str | None = None  # one of the mesh's local memories; None is its default

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(math.prod(self.shape))


@dataclass(frozen=True, slots=True, eq=False)
class Ring(Named):
    """A circular buffer on every core: `depth` slots of `shape`, with one producer and one consumer a core."""

    dtype: DType
    shape: tuple[int, ...]
    depth: int
    space: str | None = None

    @property
    def slot_bytes(self) -> int:
        return self.dtype.nbytes(math.prod(self.shape))

    @property
    def nbytes(self) -> int:
        return self.slot_bytes * self.depth


@dataclass(frozen=True, slots=True, eq=False)
class Slot(Named):
    """A program's handle on one block of a ring, bound by Reserve, Wait or Rebind."""

    ring: Ring

    @property
    def dtype(self) -> DType:
        return self.ring.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.ring.shape


@dataclass(frozen=True, slots=True, eq=False)
class Semaphore(Named):
    """One counter on every core."""

    initial: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Pipe(Named):
    """A channel. Between each pair of cores, its n-th Send meets its n-th Receive. It holds no data itself."""


@dataclass(frozen=True, slots=True, eq=False)
class Transfer(Named):
    """A program's handle on all the copies that it has started under this handle and not yet awaited."""


Local: TypeAlias = Buffer | Slot
Memory: TypeAlias = Tensor | Buffer | Slot


@dataclass(frozen=True, slots=True)
class Region:
    """A box in a memory. Dimension d has `shape[d]` elements along the memory's axis `axes[d]`.

    `origin` has an entry for every axis of the memory; axes that are not named stay fixed there. `axes` rises, except
    in the operands `a` and `b` of a Matmul, where a falling pair is a transpose. Only a tensor may be overhung.
    """

    memory: Memory
    origin: tuple[Expr, ...]
    shape: tuple[int, ...]
    axes: tuple[int, ...]

    @property
    def dtype(self) -> DType:
        return self.memory.dtype

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(math.prod(self.shape))

    @property
    def extents(self) -> tuple[int, ...]:
        """The box's size along every axis of the memory."""
        sizes = dict(zip(self.axes, self.shape, strict=True))
        return tuple(sizes.get(axis, 1) for axis in range(len(self.origin)))

    @property
    def is_whole(self) -> bool:
        """Whether it covers all of a buffer or slot."""
        return self.extents == self.memory.shape and all(at == Const(0, int64) for at in self.origin)


@dataclass(frozen=True, slots=True)
class Cores:
    """A rectangle of cores: its first row and column, and its size. It includes the caller if it covers it."""

    row: Expr
    column: Expr
    rows: Expr = Const(1, int64)
    columns: Expr = Const(1, int64)


# Statements.


@dataclass(frozen=True, slots=True, eq=False)
class Statement:
    span: Span = field(default=NOWHERE, kw_only=True)


@dataclass(frozen=True, slots=True, eq=False)
class Assign(Statement):
    var: Var
    value: Expr


@dataclass(frozen=True, slots=True, eq=False)
class Store(Statement):
    """Write one element. If `guarded`, an index out of range writes nothing; if not, the target need not check."""

    memory: Memory
    indices: tuple[Expr, ...]
    value: Expr
    guarded: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Atomic(Statement):
    """Combine `value` into one element, ordering nothing else. Out of range, it does nothing and the old value is 0."""

    op: Literal["add", "min", "max", "fmin", "fmax", "and", "or", "xor", "exchange"]
    memory: Memory
    indices: tuple[Expr, ...]
    value: Expr
    old: Var | None = None


@dataclass(frozen=True, slots=True, eq=False)
class If(Statement):
    condition: Expr
    then: Body
    otherwise: Body = ()


@dataclass(frozen=True, slots=True, eq=False)
class For(Statement):
    """Python's `range`, evaluated once. A step that is not constant is positive. The body never assigns `var`.

    An `unordered` one was written as a parallel loop, so its sums may be made in any order.
    """

    var: Var
    start: Expr
    stop: Expr
    step: Expr
    body: Body
    unordered: bool = field(default=False, kw_only=True)


@dataclass(frozen=True, slots=True, eq=False)
class While(Statement):
    condition: Expr
    body: Body


@dataclass(frozen=True, slots=True, eq=False)
class Break(Statement):
    """Leave the innermost For or While."""


@dataclass(frozen=True, slots=True, eq=False)
class Continue(Statement):
    """Start the next iteration of the innermost For or While."""


@dataclass(frozen=True, slots=True, eq=False)
class Check(Statement):
    """Stop the launch with BoundsError ("bounds") or DeviceError ("assert") unless the condition holds.

    `message` has a `{}` for each of `values`, which are int64.
    """

    condition: Expr
    kind: Literal["bounds", "assert"]
    message: str
    values: tuple[Expr, ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class Print(Statement):
    """Print the parts with nothing between them. Regions are local."""

    parts: tuple[str | Expr | Region, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Map(Statement):
    """Run a scalar body for every index in `shape`, in any order or all at once.

    The body holds Assign, Store, Atomic, Check and control flow. No index reads or writes an element that another one
    writes, except atomically. Variables assigned in the body belong to one index and are dead after it.
    """

    indices: tuple[Var, ...]
    shape: tuple[int, ...]
    body: Body


@dataclass(frozen=True, slots=True, eq=False)
class Matmul(Statement):
    """`dst = a @ b`, or `dst += a @ b`, on local 2-D regions; `dst` shares no memory with `a` or `b`.

    Products and sums use `dst.dtype.widened`, to which both operands are cast, and are rounded to `dst` at the end.
    """

    dst: Region
    a: Region
    b: Region
    accumulate: bool
    tf32: bool = False  # the target may round float32 operands to 10 bits of mantissa


@dataclass(frozen=True, slots=True, eq=False)
class Reduce(Statement):
    """Combine `src` along dimension `axis`, in any fixed order, into `dst`, which lacks that dimension.

    Both are local and share no memory. The arithmetic uses `dst.dtype.widened`. With `accumulate`, the old `dst`
    takes part.
    """

    op: str
    dst: Region
    src: Region
    axis: int
    accumulate: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Scan(Statement):
    """The inclusive running combination of `src` along `axis`, in `dst.dtype.widened`. `dst` may equal `src`."""

    op: str
    dst: Region
    src: Region
    axis: int
    reverse: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Reserve(Statement):
    """Block until the ring has a slot that is neither reserved nor filled, and bind it. Several may be held."""

    slot: Slot


@dataclass(frozen=True, slots=True, eq=False)
class Push(Statement):
    """Hand the oldest reserved slot to the consumer, once the shared loads into it have arrived."""

    ring: Ring


@dataclass(frozen=True, slots=True, eq=False)
class Wait(Statement):
    """Block until the next block that has not been waited for is pushed, and bind it. Several may be held."""

    slot: Slot


@dataclass(frozen=True, slots=True, eq=False)
class Pop(Statement):
    """Free the oldest slot that was waited for."""

    ring: Ring


@dataclass(frozen=True, slots=True, eq=False)
class Rebind(Statement):
    """Point the handle at the block with this SlotNumber. It acquires nothing."""

    slot: Slot
    number: Expr


@dataclass(frozen=True, slots=True, eq=False)
class Copy(Statement):
    """Start a DMA between regions of one shape and dtype, at most one of them in a tensor.

    It happens at any time before the Await of `transfer`; without a transfer, it is awaited at once. Elements that
    overhang a source tensor read `pad` (zero if None). With `cores`, `src` is local and `dst` is a region of a slot:
    the data lands at that slot's position in the ring on each of those cores.
    """

    src: Region
    dst: Region
    transfer: Transfer | None = None
    pad: Const | None = None
    cores: Cores | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Await(Statement):
    """Block until every copy, send and receive started under this handle is complete at both ends."""

    transfer: Transfer


@dataclass(frozen=True, slots=True, eq=False)
class SemaphoreWait(Statement):
    """Block until this core's counter equals `value`, or is at least `value`."""

    semaphore: Semaphore
    test: Literal["eq", "ge"]
    value: Expr


@dataclass(frozen=True, slots=True, eq=False)
class Signal(Statement):
    """Set or add to the counter on `cores` (None: this one). It releases what the program has done and awaited."""

    semaphore: Semaphore
    op: Literal["set", "add"]
    value: Expr
    cores: Cores | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Send(Statement):
    """Offer a local region to each of `cores`. The data moves to a receiver once that has started its Receive."""

    pipe: Pipe
    src: Region
    cores: Cores
    transfer: Transfer | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Receive(Statement):
    """Accept one Send from the single core `sender` into a local region of the same shape and dtype."""

    pipe: Pipe
    dst: Region
    sender: Cores
    transfer: Transfer | None = None


@dataclass(frozen=True, slots=True, eq=False)
class SharedLoad(Statement):
    """Load a tensor's region into a reserved slot. The data is there when that slot is pushed.

    Every core of `group`, which includes the caller, makes the same call with the same source. It may wait for the
    others, but orders nothing between cores. A mesh lets `sender` (None: the group's first core) read and multicast.
    """

    src: Region
    dst: Region
    group: Cores
    pad: Const | None = None
    sender: Cores | None = None


@dataclass(frozen=True, slots=True, eq=False)
class TargetStatement(Statement):
    """The base of a back end's own statements, which only its passes make. They have no bodies, and print by field."""

    def touched(self) -> list[tuple[Region, Literal["read", "write", "atomic"]]]:
        """What the shared analyses should know that it reads, and then writes."""
        return []


ScalarStmt: TypeAlias = Assign | Store | Atomic | If | For | While | Break | Continue | Check  # what a Map may hold
Stmt: TypeAlias = (
    ScalarStmt
    | (Map | Matmul | Reduce | Scan | Print)
    | (Reserve | Push | Wait | Pop | Rebind)
    | (Copy | Await | SemaphoreWait | Signal)
    | (Send | Receive | SharedLoad)
    | TargetStatement
)
Body: TypeAlias = tuple[Stmt, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Program(Named):
    """What one processor of every core runs. Its buffers, slots, transfers and variables are those that it uses."""

    role: Literal["compute", "datamovement"]
    body: Body


@dataclass(frozen=True, slots=True, eq=False)
class Launch:
    """Programs that run together on every core of a grid. At most one computes."""

    grid: tuple[int, int]
    programs: tuple[Program, ...]
    rings: tuple[Ring, ...] = ()
    semaphores: tuple[Semaphore, ...] = ()
    pipes: tuple[Pipe, ...] = ()


@dataclass(frozen=True, slots=True, eq=False)
class Kernel(Named):
    """Launches that run one after the other. `scalars` are passed at launch, dynamic sizes and strides among them."""

    tensors: tuple[Tensor, ...]
    scalars: tuple[Var, ...]
    launches: tuple[Launch, ...]
