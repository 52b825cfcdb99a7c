"""The tensors of a trace that stand for part or all of another, and the shape in which a result is finally kept."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.tile.arrays import Array, Region, spelled
from corelane.dataflow.frontend.tile.windows import Window, formals, have_one_size, redirected, reshaping
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.names import Names
from corelane.dataflow.ir.tile import TileLaunch


def tensor_of(array: Array) -> ir.Tensor:
    if not isinstance(array.memory, ir.Tensor) or not array.is_plain or array.memory.placement:
        raise CompileError(f"`{array.name}` must be a tensor that all the cores reach, not {array}")
    return array.memory


class Aliases:
    """A result of a call and its reshapes are a family. Whichever of them suits the most copies gets the memory."""

    def __init__(self) -> None:
        self.windows: dict[ir.Tensor, Window] = {}
        self.families: dict[ir.Tensor, list[Array]] = {}  # for each member; the result comes first

    def __contains__(self, array: Array) -> bool:
        return array.memory in self.windows or array.memory in self.families

    def _made(self, array: Array, window: Window) -> Array:
        tensor = ir.Tensor(array.name, array.memory.dtype, window.sizes, window.sizes, span=array.memory.span)
        self.windows[tensor] = window
        return Array(tensor, window.sizes, array.dtype, "global")

    def sliced(self, region: Region) -> Array:
        array, sizes = (
            region.array,
            tuple(size if ex.constant(size) else ex.maximum(size, 0) for size in region.extents),
        )
        at = iter(formals(len(sizes)))
        place = tuple(d.start if d.extent is None else ex.add(d.start, ex.mul(next(at), d.step)) for d in region.dims)
        kept = [(dim, size) for dim, size in zip(region.dims, array.sizes, strict=True) if dim.extent is not None]
        flush = frozenset(axis for axis, (dim, size) in enumerate(kept) if dim == (ex.ZERO, size, 1))
        sizes = tuple(kept[axis][1] if axis in flush else size for axis, size in enumerate(sizes))
        return array if len(flush) == array.ndim else self._made(array, Window(tensor_of(array), sizes, place, flush))

    def permuted(self, array: Array, order: Sequence[int]) -> Array:
        """Its n-th axis is the array's `order[n]`."""
        at, sizes = formals(array.ndim), tuple(array.sizes[axis] for axis in order)
        if list(order) == sorted(order):
            return array
        place = tuple(at[order.index(axis)] for axis in range(array.ndim))
        return self._made(array, Window(tensor_of(array), sizes, place, frozenset(order)))

    def expanded(self, array: Array, sizes: Sequence[ir.Expr]) -> Array:
        """NumPy's broadcasting."""
        axes = list(zip(range(len(sizes) - array.ndim, len(sizes)), array.sizes, strict=True))
        if len(sizes) < array.ndim or any(own not in (ex.ONE, sizes[axis]) for axis, own in axes):
            raise CompileError(f"shape {spelled(array.sizes)} does not broadcast to {spelled(sizes)}")
        flush = frozenset(axis for axis, own in axes if own == sizes[axis])
        place = tuple(formals(len(sizes))[axis] if axis in flush else ex.ZERO for axis, _ in axes)
        return self._made(array, Window(tensor_of(array), tuple(sizes), place, flush))

    def reshaped(self, array: Array, sizes: Sequence[ir.Expr]) -> Array:
        if not have_one_size(array.sizes, sizes):
            raise CompileError(f"cannot reshape `{array.name}` from {spelled(array.sizes)} to {spelled(sizes)}")
        window = self.windows.get(tensor := tensor_of(array))
        if window and (whole := self._reordered_units(window)):
            return self.reshaped(whole, sizes)
        family = self.families.get(tensor, [array])
        if known := next((member for member in family if member.sizes == tuple(sizes)), None):
            return known
        family.append(made := self._made(array, reshaping(tensor_of(family[0]), family[0].sizes, sizes)))
        if tensor in self.families:
            self.families[tensor_of(made)] = family
        return made

    def _reordered_units(self, window: Window) -> Array | None:
        """The member of a family that a window is, but for the places of its axes of size 1."""
        whole = next((member for member in self.families.get(window.base, ()) if member.memory is window.base), None)
        if whole is None or len(window.sizes) != whole.ndim:
            return None
        theirs = [(index, size) for index, size in zip(window.place, whole.sizes, strict=True) if size != ex.ONE]
        ours = [(at, size) for at, size in zip(formals(whole.ndim), window.sizes, strict=True) if size != ex.ONE]
        return whole if theirs == ours else None

    def resolved(
        self,
        launches: Sequence[TileLaunch],
        returned: Collection[Array],
        names: Names,
        redeclared: Callable[[Array, tuple[ir.Expr, ...]], Array],
    ) -> list[TileLaunch]:
        """The launches without windows. A tensor that is `returned` keeps its shape."""
        if not self.windows:
            return list(launches)
        plain = {t: w for t, w in self.windows.items() if t not in self.families}
        launches = [redirected(launch, plain, names)[0] for launch in launches]
        users = defaultdict[ir.Memory, list[TileLaunch]](list)
        for launch in launches:
            for family in (self.families[t] for t in walk.find(launch.body, ir.Tensor) if t in self.families):
                users[family[0].memory].append(launch)
        windows: dict[ir.Tensor, Window] = {}
        for family in (family for t, family in self.families.items() if family[0].memory is t and len(family) > 1):

            def scattered(real: Array) -> int:
                others = _windows_on(real, family)  # noqa: B023
                return sum(redirected(launch, others, Names())[1] for launch in users[family[0].memory])  # noqa: B023

            wanted = [member for member in family if any(member.memory is each.memory for each in returned)]
            if len(wanted) > 1:
                raise CompileError(f"`{family[0].name}` is returned in two shapes", hint="Reshape it after the call.")
            real = min(wanted or family, key=scattered)
            windows |= _windows_on(real if real is family[0] else redeclared(family[0], real.sizes), family)
        return [redirected(launch, windows, names)[0] for launch in launches]


def _windows_on(real: Array, family: Sequence[Array]) -> dict[ir.Tensor, Window]:
    others = (member for member in family if member.memory is not real.memory)
    return {tensor_of(member): reshaping(tensor_of(real), real.sizes, member.sizes) for member in others}
