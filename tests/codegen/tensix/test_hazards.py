"""Neither simulator minds a missing stall, so the instruction streams are held to the ISA's scheduling rules here.

Every path through each compute processor's optimised code is followed. The decoding is this file's own.
"""

import re
from typing import NamedTuple

import numpy as np
import pytest
from blockwise import blockwise
from wormhole_harness import BF16, example, normal

import corelane as cl
from corelane.codegen.tensix import isa, products, sfpu, threads
from corelane.codegen.tensix.chips import CHIPS
from corelane.codegen.tensix.layout import Memory
from corelane.runtime.driver.session import PROCESS, Settings
from corelane.runtime.targets.registry import TARGETS

PUSH, DONE_CHECK, CONFIG = 0xFFE40000, 0xFFE80004, 0xFFEF0000
WRITES_DST, UNPACR, PACR, INCRWC, STALLWAIT, SETC16 = (0x10, 0x12, 0x26), 0x42, 0x41, 0x38, 0xA2, 0xB2
LOAD, LOADI, STORE, MAD, TRANSP, NOP, SFPCONFIG, SWAP, SHFT2 = 0x70, 0x71, 0x72, 0x84, 0x8C, 0x8F, 0x91, 0x92, 0x94
REPLAY, WRCFG = 0x04, 0xB0
ADDRESS_WORDS = {"wormhole": (64, 104), "blackhole": (76, 124)}  # an UNPACR reads these before the stream goes on
CONDITIONS = {
    "wormhole": {"matrix": 0x80, "vector": 0x4000, "configuration": 0x2000},
    "blackhole": {"matrix": 0x10, "vector": 0x800, "configuration": 0x400},
}


class State(NamedTuple):
    running: frozenset = frozenset()  # the units that may have unfinished instructions
    unseen_config: bool = False
    late: int = -1  # the register that the last instruction, a multiply-add, has yet to write
    rotating: bool = False
    stored: tuple = ()  # the Dst addresses that the last four instructions stored to
    asked: bool = False  # whether the done check has been stored to since the last instruction
    writing_config: bool = False  # the last instruction was a WRCFG
    recorded: tuple = (None,) * 32  # the replay buffer


def registers_read(word):
    opcode, (target, c, b, a, first) = word >> 24, (word >> shift & 15 for shift in (4, 8, 12, 16, 20))
    special = {MAD: {a, b, c}, STORE: {first}, LOAD: set(), NOP: set(), TRANSP: set(range(8)), SFPCONFIG: {0}}
    if opcode == LOADI:
        return {first} if a in (8, 10) else set()
    overwrites_only = opcode in (0x7B, 0x7C, 0x7D, 0x80, 0x90, SHFT2) or (opcode == 0x79 and word & 1)
    return special.get(opcode, {target} if opcode == 0x7A else {c} if overwrites_only else {c, target})


def after_instruction(state, word, chip):
    opcode, running = word >> 24, set(state.running)
    late, rotating, stored = state.late, state.rotating, (*state.stored[-3:], None)
    if opcode == STALLWAIT:
        hold, until = word >> 15 & 0x1FF, word & 0x7FFF
        assert hold & 2, "a wait must hold back the next wait"
        if until & CONDITIONS[chip]["configuration"] and hold & 12:
            state = state._replace(unseen_config=False)
        if hold & 0x1C0 == 0x1C0:
            running -= {unit for unit in ("matrix", "vector") if until & CONDITIONS[chip][unit]}
        stored = stored if "vector" in running else ()
    elif opcode in (UNPACR, PACR):
        assert not state.unseen_config, "configuration may not have landed"
        assert not state.writing_config, "a word of the configuration is read too soon"
        running.add("transfer")
    elif opcode == WRCFG:
        assert "transfer" not in running or word & 0x7FF in ADDRESS_WORDS[chip], "a unit is configured while it runs"
    elif opcode in WRITES_DST:
        assert "vector" not in running, "the matrix unit may overtake the vector unit"
        running.add("matrix")
    elif opcode == SETC16 and word >> 16 & 255 != 1:
        assert not running, "a unit is configured while it runs"
    elif opcode == INCRWC:
        stored = ()
    elif LOAD <= opcode <= SHFT2:
        assert late not in registers_read(word), "a multiply-add's result is read too soon"
        assert not rotating or opcode == NOP, "a rotation needs a gap"
        assert opcode not in (LOAD, STORE) or "matrix" not in running, "the vector unit may overtake the matrix unit"
        assert opcode != LOAD or word & 0x3FF not in state.stored, "Dst is read too soon after a store"
        late, rotating = word >> 4 & 15 if opcode == MAD else -1, opcode == SHFT2
        stored = (*stored[:-1], word & 0x3FF if opcode == STORE else None)
        running.add("vector")
    stored = stored if any(x is not None for x in stored) else ()
    return State(
        frozenset(running), state.unseen_config, late, rotating, stored, False, opcode == WRCFG, state.recorded
    )


def expanded(words, recorded):
    """The instructions that leave the replay expander, and what its buffer then holds."""
    result, buffer, words = [], list(recorded), iter(words)
    for word in words:
        places = range(word >> 14 & 31, (word >> 14 & 31) + (word >> 4 & 63))
        if word >> 24 != REPLAY:
            result.append(word)
        elif word & 1:
            buffer[places.start : places.stop] = [next(words) for _ in places]
        else:
            result += [buffer[place] for place in places]
    assert None not in result, "instructions are replayed that were not recorded"
    return result, tuple(buffer)


class Listing:
    def __init__(self, text, counters, chip):
        self.counters, self.chip, self.seen = counters, chip, set()
        arrays = re.findall(r"^(@tensix\.\d+) = .*?\] \[(.*)\]", text, re.M)
        rotated = {
            name: [int(x) & 0xFFFFFFFF for x in re.findall(r"i32 (-?\d+)", words)][:-1] for name, words in arrays
        }
        self.routines = {name: [(x >> 2 | x << 30) & 0xFFFFFFFF for x in words] for name, words in rotated.items()}
        main = re.search(r"@main\(.*?\n(.*?)^}", text, re.S | re.M)[1]
        self.blocks = dict(re.findall(r'^"?([-\w.]+)"?:.*\n((?:  .*\n)+)', main, re.M))
        self.definitions = dict(re.findall(r"^  (%\S+) = (.*)", main, re.M))

    def pushed(self, operand):
        """The constant part of an instruction whose operands are computed."""
        parts = [operand]
        for part in parts:
            if part[0] != "%":
                return int(part) & 0xFFFFFFFF
            parts += set(re.findall(r"(?<= )(-?\d{9,}|%[-\w.]+)", self.definitions.get(part, ""))) - set(parts)
        raise AssertionError(f"{operand} has no opcode")

    def after_line(self, state, line):
        if call := re.search(r"call void (@tensix\S+)\(\)", line):
            words, recorded = expanded(self.routines[call[1]], state.recorded)
            state = state._replace(recorded=recorded)
            for word in words:
                self.seen.add(word >> 24)
                state = after_instruction(state, word, self.chip)
            return state
        access = re.search(r"(load|store) volatile i32 ?([^,]*), ptr inttoptr \(i32 (-?\d+)", line)
        kind, operand, address = (access[1], access[2], int(access[3]) & 0xFFFFFFFF) if access else (None, None, 0)
        if address == DONE_CHECK:
            assert kind == "store" or state.asked, "the done check's load may overtake an instruction"
            idle = State(unseen_config=state.unseen_config, recorded=state.recorded)
            return state._replace(asked=True) if kind == "store" else idle
        if kind == "store" and address == PUSH:
            return after_instruction(state, self.pushed(operand), self.chip)
        if kind == "store" and address >= CONFIG:
            assert "transfer" not in state.running, "a unit is configured while it runs"
            return state._replace(unseen_config=True)
        if kind == "store" and address in self.counters:
            assert not state.running, "a counter is raised before the work is done"
        return state

    def follow(self):
        todo, done = [("entry", State())], set()
        while todo:
            label, state = todo.pop()
            if (label, state) not in done:
                done.add((label, state))
                for line in self.blocks[label].splitlines():
                    state = self.after_line(state, line)
                todo += [(target, state) for target in re.findall(r'label %"?([-\w.]+)', self.blocks[label])]
        return self.seen


def opcodes_checked(monkeypatch, run, chip="wormhole"):
    """Check the kernels that `run` launches, which the host stands in for."""
    seen = set()

    def check(launch):
        job = launch.compiled.job()
        files, (only,) = TARGETS[chip].build(job, listings=True).files, job.kernel.launches
        memory = Memory(job.kernel, only, CHIPS[chip])
        rings = [memory.place(("counters", ring)) for ring in only.rings]
        counters = {*range(memory.counters, memory.counters + 12, 4), *rings, *(at + 4 for at in rings)}
        for name in ("unpack", "math", "pack"):
            seen.update(Listing(files[f"{name}.ll"].decode(), counters, chip).follow())

    monkeypatch.setattr(PROCESS, "defaults", Settings("interpreter", check=False))
    monkeypatch.setattr(PROCESS, "observers", [check])
    run()
    return seen


def mixed():
    def function(a, b):
        product = cl.where(cl.iota(a.shape, 0) < cl.iota(a.shape, 1), a @ b.T, a.T)
        return cl.math.gelu(product - product.max(axis=1, keepdims=True)) / product.sum(axis=0) + product.min()

    blockwise(function, *normal(2, 64, 64, dtype=BF16))


def every_function():
    functions = [getattr(cl.math, name) for name in ("asinh", "atan", "erf", "tan", "cosh", "log1p", "rsqrt")]
    blockwise(lambda x: sum(function(x) for function in functions), normal(64))


def unpacking():
    def function(codes):
        values = cl.empty((32, 64), cl.float32)
        for i, j in cl.parallel(32, 64):
            nibble = codes[i, j // 2] >> 4 * (j % 2) & 15
            values[i, j] = cl.bitcast(codes[i, j // 16], cl.float8_e5m2).astype(cl.float32) * (nibble * nibble)
        return values

    blockwise(function, np.ones((32, 32), np.uint8), shape=(32, 64), dtype=np.uint8)


def shifts():
    blockwise(lambda x: x[1:41, 3:35] + x[8:48, :32], normal(48, 40), shape=(40, 32))


def matmul():
    example("matmul")["matmul"].using(grid=(1, 1))(*normal(3, 128, 128), 64, 128, 32)


def matmul_summed_in_l1():
    example("matmul")["matmul"].using(grid=(1, 1))(*normal(3, 128, 128), 128, 128, 64)


def row_by_matrix():
    blockwise(lambda a: a[:1] * 2 @ a + a, normal(64, 64, dtype=BF16))


def attention():
    example.__wrapped__("tile_attention")["attention"](*normal(3, 1, 1, 64, 32), True, 32, 32)


@pytest.mark.parametrize(
    ("run", "expected"),
    [
        (mixed, {0x12, 0x26, SHFT2, TRANSP, SWAP}),
        (every_function, {MAD}),
        (unpacking, {SHFT2, MAD}),
        (shifts, {SHFT2, TRANSP}),
        (matmul, {0x26, WRCFG}),
        (matmul_summed_in_l1, {0x26}),
        (row_by_matrix, {0x26}),
        (attention, {0x26, MAD}),
    ],
)
@pytest.mark.parametrize("chip", CHIPS)
def test_streams_obey_the_rules(run, expected, chip, monkeypatch):
    assert opcodes_checked(monkeypatch, run, chip) >= {UNPACR, PACR, *expected}


def without_gaps(self, word, *reads):
    self.words.append(word)


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "message"),
    [
        (sfpu._Assembler, "_emit", without_gaps, "read too soon"),
        (isa, "SETTLE", isa.reset_counters(), "may overtake|configured while"),
        (isa, "CONFIG_STORED", 1, "may not have landed"),
        (isa, "configure_from", lambda register, number: [WRCFG << 24 | register << 16 | number], "read too soon"),
        (products, "recording", lambda unit, turned: [], "not recorded"),
        (threads.Unpack, "_catch_up", lambda self: None, "configured while|before the work is done"),
        (threads.Math, "drain", lambda self: None, "before the work is done"),
        (threads.Unpack, "drain", lambda self: None, "configured while|before the work is done"),
    ],
)
def test_a_missing_stall_is_noticed(owner, name, replacement, message, monkeypatch):
    monkeypatch.setattr(owner, name, replacement)
    with pytest.raises(AssertionError, match=message):
        opcodes_checked(monkeypatch, lambda: blockwise(lambda a: cl.math.exp(a @ a), np.eye(32, dtype=BF16)))
