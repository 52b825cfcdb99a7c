"""Straight-line code for the vector unit: a graph of its operations, given registers and put in order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass

from corelane.codegen.tensix import isa
from corelane.codegen.tensix.isa import Opcode

_REGISTERS = range(8)
_WIRED = {0: isa.ZERO, 0x3F800000: isa.ONE, 0xBF800000: isa.MINUS_ONE}
_OVERWRITING = {"add": Opcode.SFPIADD, "and": Opcode.SFPAND, "or": Opcode.SFPOR, "xor": Opcode.SFPXOR}
_UNARY = {
    "not": (Opcode.SFPNOT, 0),
    "negate": (Opcode.SFPMOV, 1),
    "magnitude": (Opcode.SFPABS, 0),
    "to_float": (Opcode.SFPCAST, 0),
}
_ROTATE, _KEEP_FLAGS = 3, 4  # modes of SFPSHFT2 and SFPIADD


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """32 lanes of 32 bits. `number` is a constant's bits, an input's key, a distance, an addend, or flags."""

    op: str
    args: tuple[Node, ...] = ()
    number: int = 0


class Graph:
    """Makes nodes, never the same one twice. A condition is true where its sign bit is set."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[object, ...], Node] = {}

    def __call__(self, op: str, *args: Node, number: int = 0) -> Node:
        if op in ("not", "negate") and args[0].op == op:
            return args[0].args[0]
        if op == "negate" and args[0].op == "constant":
            return self.constant(args[0].number ^ 1 << 31)
        if op == "add" and args[1].op == "constant" and (args[1].number + 2048) % (1 << 32) < 4096:
            op, args, number = "add_small", args[:1], args[1].number
        if op in ("add_small", "shift") and not number:
            return args[0]
        if op == "choose" and args[0].op == "not":
            args = args[0].args[0], args[2], args[1]
        return self._nodes.setdefault((op, args, number), Node(op, args, number))

    def constant(self, bits: int) -> Node:
        return self("constant", number=bits & 0xFFFFFFFF)

    def input(self, key: int) -> Node:
        return self("input", number=key)

    def is_zero(self, x: Node) -> Node:
        return self("and", self("add", x, self.constant(-1)), self("not", x))

    def times(self, x: Node, factor: int) -> Node:
        """There is no integer multiplier."""
        if factor < 0:
            return self("subtract", self.constant(0), self.times(x, -factor))
        terms = [self("shift", x, number=bit) for bit in range(32) if factor >> bit & 1]
        total = terms.pop() if terms else self.constant(0)
        for term in terms:
            total = self("add", total, term)
        return total

    def rotated(self, x: Node, lanes: int) -> Node:
        """Each row of eight lanes, turned."""
        return self("rotate", self.rotated(x, lanes - 1)) if lanes else x


def ordered(roots: Iterable[Node]) -> list[Node]:
    """Every node after its operands, the deepest of which go first so that few values wait in registers."""
    depths: dict[Node, int] = {}
    done: dict[Node, None] = {}

    def measure(node: Node) -> int:
        if node not in depths:
            depths[node] = 1 + max(map(measure, node.args), default=0)
        return depths[node]

    def visit(node: Node) -> None:
        if node not in done:
            for arg in sorted(node.args, key=measure, reverse=True):
                visit(arg)
            done[node] = None

    for root in roots:
        visit(root)
    return list(done)


@dataclass(frozen=True)
class Routine:
    """`body` handles 32 elements, at Dst addresses relative to a counter. `setup` runs before the first."""

    setup: tuple[int, ...]
    body: tuple[int, ...]
    tiles: int  # of Dst, with those that values were spilled to


def assemble(
    results: Mapping[int, Node], inputs: Mapping[int, int], first_free_tile: int, spare: Container[int] = ()
) -> Routine:
    """Code that stores each result at its address. `inputs` has the address for each key, and may share addresses.

    The inputs at the `spare` addresses have a tile each, which may be spilled to after their last use.
    """
    assembler = _Assembler(results, inputs, first_free_tile)
    assembler.spills |= {at // isa.TILE_ROWS: node for node, at in assembler.in_dst.items() if at in spare}
    return assembler.run()


class _Assembler:
    """One pass over the nodes. When registers run out, the value that is needed last gives up its own."""

    def __init__(self, results: Mapping[int, Node], inputs: Mapping[int, int], first_free_tile: int) -> None:
        nodes = ordered(results.values())
        self.results, self.tiles = results, first_free_tile
        self.work = [node for node in nodes if node.args]
        self.uses: dict[Node, list[int]] = {node: [] for node in nodes}
        for time, operands in enumerate([*(node.args for node in self.work), tuple(results.values())]):
            for operand in dict.fromkeys(operands):
                self.uses[operand].append(time)
        self.in_dst = {node: inputs[node.number] for node in nodes if node.op == "input"}
        self.spills: dict[int, Node] = {}
        self.held: dict[int, Node] = {}
        self.busy: set[int] = set()  # the present instruction's registers
        self.words: list[int] = []
        self.late: int | None = None  # a result that the very next instruction cannot read

        self.fixed = {node: isa.TWICE_LANE for node in nodes if node.op == "twice_lane"}
        self.fixed |= {node: _WIRED[node.number] for node in nodes if node.op == "constant" and node.number in _WIRED}
        costs = Counter[Node]()
        for node in nodes:
            if node.op == "constant" and node not in self.fixed:
                costs[node] = len(self.uses[node]) * len(isa.load_constant(0, node.number))
        self.setup: list[int] = []
        for register, (node, _) in zip(isa.SPARE_CONSTANTS, costs.most_common(), strict=False):
            self.fixed[node] = register
            self.setup += isa.set_constant(register, node.number)

    def run(self) -> Routine:
        for node in self.work:
            self.busy.clear()
            self._compute(node)
        self.busy.clear()
        # All results are in registers before any is stored, since they may replace inputs.
        registers = {address: self._operand(node) for address, node in self.results.items()}
        for address, register in registers.items():
            if register > isa.MINUS_ONE:  # a store cannot name these
                register, constant = self._free_register(), register
                self._emit(isa.sfpu(Opcode.SFPMOV, register, constant))
            self._emit(isa.store(register, address), register)
        return Routine(tuple(self.setup), (*self.words, *[isa.NOP] * (self.late is not None)), self.tiles)

    def _emit(self, word: int, *reads: int) -> None:
        if self.late in reads:
            self.words.append(isa.NOP)
        self.words.append(word)
        self.late = None

    def _free_register(self) -> int:
        def next_use(register: int) -> float:
            uses = self.uses[self.held[register]] if register in self.held else None
            return uses[0] if uses else float("inf")

        def reloadable(register: int) -> bool:
            node = self.held.get(register)
            return node is None or not self.uses[node] or node.op == "constant" or node in self.in_dst

        register = max((r for r in _REGISTERS if r not in self.busy), key=lambda r: (reloadable(r), next_use(r)))
        if not reloadable(register):
            self._spill(register)
        self.held.pop(register, None)
        self.busy.add(register)
        return register

    def _spill(self, register: int) -> None:
        tile = next((tile for tile, node in self.spills.items() if not self.uses[node]), self.tiles)
        self.tiles = max(self.tiles, tile + 1)
        self.spills[tile] = self.held[register]
        self.in_dst[self.held[register]] = tile * isa.TILE_ROWS
        self._emit(isa.store(register, tile * isa.TILE_ROWS), register)

    def _place(self, node: Node) -> int | None:
        return self.fixed.get(node, next((register for register, held in self.held.items() if held is node), None))

    def _materialise(self, node: Node, register: int) -> None:
        if node.op == "constant":
            for word in isa.load_constant(register, node.number):
                self._emit(word, register)
            return
        address = self.in_dst[node]
        while any(word >> 24 == Opcode.SFPSTORE and word & 0x3FF == address for word in self.words[-4:]):
            self._emit(isa.NOP)  # a write to Dst takes four cycles
        self._emit(isa.load(register, address), register)

    def _operand(self, node: Node) -> int:
        register = self._place(node)
        if register is None:
            register = self._free_register()
            self._materialise(node, register)
            self.held[register] = node
        self.busy.add(register)
        return register

    def _is_last_use(self, node: Node) -> bool:
        return len(self.uses[node]) == 1

    def _scratch_copy(self, node: Node, others: Iterable[Node] = ()) -> int:
        """A register that holds the value, and that the instruction may overwrite."""
        source = self._place(node)
        if source in _REGISTERS and self._is_last_use(node) and node not in others:
            assert source is not None
            self.busy.add(source)
            return source
        register = self._free_register()
        if source is None:
            self._materialise(node, register)
        else:
            self._emit(isa.sfpu(Opcode.SFPMOV, register, source), source)
        return register

    def _result_register(self, args: tuple[Node, ...]) -> int:
        dying = (self._place(arg) for arg in args if self._is_last_use(arg))
        register = next((register for register in dying if register in _REGISTERS), None)
        return self._free_register() if register is None else register

    def _compute(self, node: Node) -> None:
        args = node.args
        read = args[-1:] if node.op == "after" else args
        self.busy.update(register for arg in read if (register := self._place(arg)) is not None)
        if node.op == "mad" or node.op == "rotate" or node.op == "add_small" or node.op in _UNARY:
            sources = [self._operand(arg) for arg in args]
            target = self._result_register(args)
            if node.op == "mad":
                self._emit(isa.mad(target, *sources) | node.number, *sources)
                self.late = target
            elif node.op == "rotate":
                self._emit(isa.sfpu(Opcode.SFPSHFT2, target, sources[0], _ROTATE), *sources)
                self._emit(isa.NOP)
            else:
                op, mode = _UNARY.get(node.op, (Opcode.SFPIADD, 1 | _KEEP_FLAGS))
                self._emit(isa.sfpu(op, target, sources[0], mode, node.number), *sources)
        else:
            target = self._overwrite(node)
        for arg in dict.fromkeys(args):
            self.uses[arg].pop(0)
        self.held[target] = node

    def _overwrite(self, node: Node) -> int:
        """The instructions whose result replaces an operand."""
        *others, last = node.args
        if node.op in _OVERWRITING and (last in self.fixed or not self._is_last_use(last)):
            others, last = [last], others[0]
        if node.op in ("least", "greatest"):
            low = self._scratch_copy(others[0], [last])
            high = self._scratch_copy(last, others)
            self._emit(isa.sfpu(Opcode.SFPSWAP, low, high, 1), low, high)
            return low if node.op == "least" else high
        if node.op == "after":  # it only puts its other operands first
            return self._scratch_copy(last, others)
        sources = [self._operand(arg) for arg in others]
        target = self._scratch_copy(last, others)
        if node.op == "shift":
            self._emit(isa.sfpu(Opcode.SFPSHFT, target, 0, 1, node.number), target)
        elif node.op == "shift_by":  # left by the first operand, or right if that is negative
            self._emit(isa.sfpu(Opcode.SFPSHFT, target, sources[0]), target, *sources)
        elif node.op == "choose":
            self._emit(isa.sfpu(Opcode.SFPSETCC, 0, sources[0]), sources[0])
            self._emit(isa.sfpu(Opcode.SFPMOV, target, sources[1]), sources[1], target)
            self._emit(isa.sfpu(Opcode.SFPENCC))
        else:
            mode = {"add": _KEEP_FLAGS, "subtract": 2 | _KEEP_FLAGS}.get(node.op, 0)
            self._emit(isa.sfpu(_OVERWRITING.get(node.op, Opcode.SFPIADD), target, sources[0], mode), target, *sources)
        return target
