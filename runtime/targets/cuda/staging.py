"""Lending CPU tensors to the GPU for one launch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import c_size_t, c_uint64, c_void_p

from corelane.runtime.memory.overlaps import stretches
from corelane.runtime.memory.tensors import TensorLayout
from corelane.runtime.targets.cuda import driver


@contextmanager
def on_device(
    addresses: Sequence[int], layouts: Sequence[TensorLayout], written: Sequence[bool]
) -> Iterator[list[int]]:
    """The addresses of copies, which overlap as the tensors do. The context must be current."""
    shifts = [0] * len(addresses)
    with ExitStack() as allocations:
        for start, end, group in stretches(addresses, layouts):
            skew = start % 16 if len(group) > 1 else 0  # which keeps every one of them aligned
            # Whole words, since an atomic on a narrow element works on the word around it.
            memory = driver.fetch(c_uint64, "cuMemAlloc_v2", c_size_t(-(-(skew + end - start) // 4) * 4))
            allocations.callback(driver.library().cuMemFree_v2, c_uint64(memory))
            driver.call("cuMemcpyHtoD_v2", c_uint64(memory + skew), c_void_p(start), c_size_t(end - start))
            for n in group:
                shifts[n] = memory + skew - start
        yield [address + shift if shift else 0 for address, shift in zip(addresses, shifts, strict=True)]
        for address, layout, shift, changed in zip(addresses, layouts, shifts, written, strict=True):
            if changed and shift:
                start, end = (address + offset for offset in layout.reach)
                driver.call("cuMemcpyDtoH_v2", c_void_p(start), c_uint64(start + shift), c_size_t(end - start))
