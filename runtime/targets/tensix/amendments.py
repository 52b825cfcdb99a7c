"""Where wolfpine 2.2 departs from the chips in ways that our code would meet, and the changes that close the gap.

They are made in the device's own process, to the one release that the `wormhole` extra pins.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from corelane.codegen.tensix import isa
from corelane.codegen.tensix.chips import Chip
from corelane.dataflow.ir.dtypes import Format, bfloat4_b, bfloat8_b, bfloat16
from corelane.dataflow.machine.paging import PAGE
from corelane.runtime.memory import quantisation
from corelane.runtime.targets.tensix.pages import Array, cells_in, tiles_of

_BLOCK_FLOATS = {isa.BFP8: bfloat8_b, isa.BFP4: bfloat4_b}


@cache
def apply(chip: Chip) -> None:
    # It would put a core that polls to sleep, and can then miss the write that the core is waiting for.
    os.environ["TT_SIM_FIRMWARE_IDLE"] = "0"
    _multicast_to_cores_only(chip)
    _unpack_block_floats()
    _pack_in_every_way()


def _multicast_to_cores_only(chip: Chip) -> None:
    """Blackhole has two columns of other tiles among its cores. They take no multicast, and so acknowledge none."""
    network: Any = importlib.import_module("framework.network.tt_noc")
    covered = network.rectangle_destinations
    network.rectangle_destinations = lambda *corners: [place for place in covered(*corners) if place[0] in chip.columns]


@contextmanager
def _replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(before)


def _showing(unit: Any, format: int) -> Callable[..., Any]:
    """A unit's way to read the configuration, with this format in place of the one that its tile has in L1."""
    get = unit.getConfigValue

    def shown(state: int, name: str, *count: int) -> Any:
        value = get(state, name, *count)
        if name.endswith("TileDescriptor"):
            return [value[0] & ~15 | format, *value[1:]]
        return format if name.endswith("Out_data_format") else value

    return shown


def _unpack_block_floats() -> None:
    """It has none, so it is shown the tile as bfloat16, and takes as long as for that."""
    unit: Any = importlib.import_module("framework.pe.tensix.backends.unpacker").UnPackerUnit
    prepare, unpack = unit.read_unpack_state, unit.perform_unpack_state

    def prepare_any(self: Any, *instruction: Any) -> Any:
        dtype = _BLOCK_FLOATS.get(self.getConfigValue(0, f"THCON_SEC{self.unpacker_id}_REG2_Out_data_format"))
        with _replaced(self, getConfigValue=_showing(self, isa.BF16)) if dtype else nullcontext():
            return {**prepare(self, *instruction), "block float": dtype}

    def unpack_any(self: Any, thread: int, state: dict[str, Any]) -> Any:
        if (dtype := state["block float"]) is None:
            return unpack(self, thread, state)
        start = state["inAddr_Datums"]
        page = np.frombuffer(bytes(self.backend.addressable_memory.read(start, dtype.nbytes(PAGE))), np.uint8)
        wide = quantisation.decode(cells_in(page[None], dtype), dtype).astype(bfloat16.numpy).tobytes()
        memory = SimpleNamespace(read=lambda address, size: wide[address - start :][:size])
        with _replaced(self.backend, addressable_memory=memory):
            return unpack(self, thread, state)

    unit.read_unpack_state, unit.perform_unpack_state = prepare_any, unpack_any


def _pack_in_every_way() -> None:
    """Its packers overwrite L1 when told to add to it, and have no block floats. Here neither costs more cycles."""
    unit: Any = importlib.import_module("framework.pe.tensix.backends.packer").PackerUnit
    pack = unit.handle_pacr

    def pack_any(self: Any, *instruction: Any) -> Any:
        memory, elements = self.backend.addressable_memory, vars(self).setdefault("elements", [])
        dtype = _BLOCK_FLOATS.get(self.getConfigValue(0, "THCON_SEC0_REG1_Out_data_format"))
        if not (dtype or self.getConfigValue(0, "THCON_SEC0_REG1_Pack_L1_Acc")):
            return pack(self, *instruction)
        held_back = SimpleNamespace(write=lambda address, data: elements.append((address, data)))
        with (
            _replaced(self.backend, addressable_memory=held_back),
            _replaced(self, getConfigValue=_showing(self, isa.FP32)),
        ):
            pack(self, *instruction)
        if len(elements) == PAGE:  # Blackhole takes sixteen instructions to get here
            start, values = elements[0][0], np.frombuffer(b"".join(data for _, data in elements), np.float32)
            with np.errstate(all="ignore"):
                page = (
                    _rounded(values, dtype)
                    if dtype
                    else values + np.frombuffer(bytes(memory.read(start, 4 * PAGE)), np.float32)
                )
            memory.write(start, page.tobytes())
            elements.clear()

    unit.handle_pacr = pack_any


def _rounded(values: Array, dtype: Format) -> Array:
    """A page as the packer makes it: cut to bfloat16, rounded to seven bits with ties away from zero, and cut again."""
    bits = (values.view(np.uint32) >> 16).astype(np.int64).reshape(-1, dtype.group)
    exponents = bits >> 7 & 255
    shared = exponents.max(1, keepdims=True)
    shift = np.minimum(shared - exponents, 9)
    size = np.minimum(np.where(exponents, bits & 127 | 128, 0) + (1 << shift) >> shift + 1, 127) >> 8 - dtype.bits
    return tiles_of((shared << 8 | size | (bits >> 15) * (size > 0) << dtype.bits - 1).reshape(1, PAGE), dtype)
