"""A tensor in a storage format: planes of bytes, in NumPy or in torch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.ir.dtypes import FORMATS, Format, as_dtype, float32
from corelane.dataflow.ir.expressions import constant_strides
from corelane.dataflow.passes.unpacking import PlaneArguments
from corelane.runtime.memory import quantisation
from corelane.runtime.memory.planes import PlaneView
from corelane.runtime.memory.quantisation import Array
from corelane.runtime.memory.resident import DeviceTensor
from corelane.runtime.memory.tensors import LIBRARIES, Library, TensorLayout, adopt, as_array, is_torch, layout_of


@contextmanager
def _at_callers_line() -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        error.span = error.span or caller_span()
        raise


def _as_format(value: object) -> Format:
    dtype = as_dtype(value)
    if not isinstance(dtype, Format):
        raise ArgumentError(f"{dtype} is not a storage format", hint=f"Use one of {', '.join(FORMATS)}.")
    return dtype


def in_main_memory(tensor: Any) -> Array:
    """A view of a tensor that is there already, and else a copy."""
    if isinstance(tensor, DeviceTensor):
        return np.asarray(tensor)
    return as_array(tensor.detach().cpu() if is_torch(tensor) else tensor)


def _beside(array: Array | None, like: Any) -> Any:
    """The array in the library of another tensor, and on its device."""
    return sys.modules["torch"].from_numpy(array).to(like.device) if is_torch(like) and array is not None else array


def _bytes(name: str, tensor: Any) -> Any:
    """A dense tensor with elements of one byte, seen as uint8."""
    plane: Any = tensor.detach() if is_torch(tensor) else as_array(tensor)
    if plane.itemsize != 1 or not plane.ndim:
        raise ArgumentError(f"`{name}` must be an array of bytes, not {plane.dtype}{list(plane.shape)}")
    if not (plane.is_contiguous() if is_torch(plane) else plane.flags.c_contiguous):
        raise ArgumentError(f"`{name}` must be contiguous", hint="Pass a dense copy.")
    return plane.view(sys.modules["torch"].uint8 if is_torch(plane) else np.uint8)


def check_groups(shape: Sequence[int], dtype: Format) -> None:
    if not shape or shape[-1] % dtype.group:
        message = f"{dtype} has groups of {dtype.group} along the last axis, which does not suit shape {tuple(shape)}"
        raise ArgumentError(message, hint="Pad that axis with zeros.")


class Packed:
    """A copy of a tensor, rounded to a storage format. A kernel takes it as a tensor of that type, to read or write."""

    dtype: Format
    codes: Any  # uint8. Two codes of four bits share a byte, the first below
    scales: Any  # uint8, one for each group; None in a format that has none

    def __init__(self, tensor: object, dtype: object = None) -> None:
        """Without a `dtype`, the tensor's own is meant, such as ml_dtypes.int4."""
        with _at_callers_line():
            source = adopt(tensor)
            layout = layout_of(source)
            self.dtype = _as_format(layout.dtype if dtype is None else dtype)
            check_groups(layout.shape, self.dtype)
            if layout.dtype.is_packed and not isinstance(source, np.ndarray):
                source = as_packed(source).unpack()
            cells = quantisation.encode(_computed(in_main_memory(source), self.dtype), self.dtype)
        self.codes, self.scales = (_beside(plane, source) for plane in quantisation.planes_of(cells, self.dtype))

    @classmethod
    def from_bytes(cls, dtype: object, codes: object, scales: object = None) -> Packed:
        """A tensor that is packed already, as in a checkpoint. Nothing is copied."""
        with _at_callers_line():
            kind = _as_format(dtype)
            if kind.is_scaled == (scales is None):
                raise ArgumentError(f"{kind} {'needs its' if kind.is_scaled else 'has no'} scales")
            packed = _of(kind, _bytes("codes", codes), None if scales is None else _bytes("scales", scales))
            check_groups(packed.shape, kind)
            wanted = (*packed.shape[:-1], packed.shape[-1] // kind.group)
            if scales is not None and packed.scales.shape != wanted:
                raise ArgumentError(f"`scales` must have shape {wanted}, not {tuple(packed.scales.shape)}")
            if len({(is_torch(plane), layout_of(plane).device) for plane in packed._planes}) > 1:
                raise ArgumentError("`codes` and `scales` must be of one library, and on one device")
        return packed

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.codes.shape[-1] * self.dtype.divisors[0])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(plane.nbytes for plane in self._planes)

    @property
    def device(self) -> Any:
        return getattr(self.codes, "device", "cpu")  # NumPy 1 has no such member

    def __repr__(self) -> str:
        return f"<{self.dtype} tensor of shape {self.shape} on {self.device}>"

    def unpack(self) -> Any:
        """The values, exactly: as float32, or as int8 or uint8. They are in the planes' library, on their device."""
        return _beside(quantisation.decode(self._cells(), self.dtype), self.codes)

    def __getitem__(self, key: Any) -> Packed:
        """A view. Along the last axis it takes whole groups."""
        items = list(key) if isinstance(key, tuple) else [key]
        at = next((n for n, item in enumerate(items) if item is Ellipsis), len(items))
        items[at : at + 1] = [slice(None)] * (self.ndim - len(items) + (at < len(items)))
        *leading, last = items
        start, stop, step = last.indices(self.shape[-1]) if isinstance(last, slice) else (0, 0, 0)
        is_basic = len(items) == self.ndim and all(isinstance(item, slice | int | np.integer) for item in leading)
        if not is_basic or step != 1 or start % self.dtype.group or stop % self.dtype.group:
            message = f"{self} takes integers and slices, with whole groups of {self.dtype.group} along its last axis"
            raise ArgumentError(message, caller_span(), "Index what unpack() gives.")
        planes = zip(self._planes, self.dtype.divisors, strict=True)
        return _of(self.dtype, *(plane[(*leading, slice(start // n, stop // n))] for plane, n in planes))

    def __setitem__(self, key: Any, value: object) -> None:
        part = self[key]
        source = value if isinstance(value, Packed) and value.dtype is self.dtype else Packed(value, self.dtype)
        if source.shape != part.shape:
            raise ArgumentError(f"cannot put shape {source.shape} into {part}", caller_span())
        part._assign(source._planes)

    # The rest is internal.

    @property
    def _planes(self) -> tuple[Any, ...]:
        return (self.codes,) if self.scales is None else (self.codes, self.scales)

    def _assign(self, planes: Sequence[Any]) -> None:
        for own, new in zip(self._planes, planes, strict=False):
            own[...] = new if is_torch(own) and is_torch(new) else _beside(in_main_memory(new), own)

    def _cells(self) -> Array:
        scales = None if self.scales is None else in_main_memory(self.scales)
        return quantisation.cells_of(in_main_memory(self.codes), scales, self.dtype)

    def _new_zeros(self, shape: tuple[int, ...]) -> Packed:
        return zeros(shape, self.dtype, self.codes)


def _of(dtype: Format, codes: Any, scales: Any = None) -> Packed:
    packed = object.__new__(Packed)
    packed.dtype, packed.codes, packed.scales = dtype, codes, scales
    return packed


def _computed(values: Array, dtype: Format) -> Array:
    """As a store converts them. A float that becomes an integer is truncated and saturates, and NaN gives 0."""
    with np.errstate(all="ignore"):
        if dtype.is_integer and not as_dtype(values.dtype).is_integer:
            values = np.nan_to_num(values.astype(np.float64)).clip(*dtype.limits)
        return values.astype(dtype.computed.numpy if dtype.is_integer else float32.numpy, copy=False)


def zeros(shape: Sequence[int], dtype: Format, like: Any) -> Packed:
    """In the library of another tensor, and on its device."""
    check_groups(shape, dtype)
    shapes = [(*shape[:-1], shape[-1] // divisor) for divisor in dtype.divisors]
    if is_torch(like):
        return _of(dtype, *(like.new_zeros(each, dtype=sys.modules["torch"].uint8) for each in shapes))
    return _of(dtype, *(np.zeros(each, np.uint8) for each in shapes))


def with_planes(packed: Packed, change: Callable[[Any], Any]) -> Packed:
    """The same values, with each plane put elsewhere."""
    return _of(packed.dtype, *map(change, packed._planes))


def viewed(whole: DeviceTensor) -> Packed:
    """A device's own packed tensor, as users know them."""
    dtype = _as_format(whole._layout.dtype)
    return _of(dtype, *(PlaneView(whole, number) for number in range(len(dtype.divisors))))


def _whole(tensor: Any) -> Any:
    return tensor.codes.whole if isinstance(tensor, Packed) and isinstance(tensor.codes, PlaneView) else tensor


def as_packed(tensor: Any) -> Any:
    """What has the `codes` and `scales` of a kernel's packed argument, which may be torch's float4_e2m1fn_x2."""
    if is_torch(tensor):
        return _of(_as_format(tensor.dtype), tensor.detach().view(sys.modules["torch"].uint8))
    return tensor


def arrays_of(tensors: Sequence[Any]) -> list[Array]:
    """Arguments as the interpreter holds them: views, or for a packed one a copy of its cells, which twins share."""
    arrays, cells = [], dict[object, Array]()
    for tensor in tensors:
        if not (layout := layout_of(tensor)).dtype.is_packed:
            arrays.append(as_array(tensor))
            continue
        packed = as_packed(tensor)
        arrays.append(cells.setdefault((layout, *map(address_of, packed._planes)), packed._cells()))
    return arrays


def put_cells(tensor: Any, cells: Array) -> None:
    packed = as_packed(tensor)
    packed._assign(quantisation.planes_of(cells, packed.dtype))


def _layout(packed: Packed) -> TensorLayout:
    codes, *_ = layouts = [layout_of(plane) for plane in packed._planes]
    dense, step = constant_strides(packed.shape), packed.dtype.divisors[0]
    # The strides of one plane follow from the other's, except those that are never used.
    axes = zip(codes.shape[:-1], codes.strides, dense, strict=False)
    strides = (*(stride * step if size > 1 else unused for size, stride, unused in axes), 1)
    return TensorLayout(packed.dtype, packed.shape, strides, codes.device, all(each.writable for each in layouts))


def _key(packed: Packed) -> object:
    return packed.dtype, *(LIBRARIES[type(plane)].key(plane) for plane in packed._planes)


def address_of(plane: Any) -> int:
    return LIBRARIES[type(plane)].address(plane)


LIBRARIES[Packed] = Library(_key, _layout, lambda packed: address_of(packed.codes))


def check_twins(tensors: Mapping[str, Any]) -> None:
    """Of two arguments that overlap, where one is written. If either is packed, they must be one tensor."""
    layouts = [layout_of(tensor) for tensor in tensors.values()]
    if any(layout.dtype.is_packed for layout in layouts):
        places = (tuple(map(address_of, as_packed(tensor)._planes)) for tensor in tensors.values())
        if layouts[0][:4] != layouts[1][:4] or len(set(places)) > 1:
            names = " and ".join(f"`{name}`" for name in tensors)
            raise ArgumentError(f"{names} overlap in part, and one is packed", hint="Pass a copy of one of them.")


def in_planes(
    planes: PlaneArguments, addresses: Sequence[int], scalars: Sequence[Any], tensors: Sequence[Any]
) -> tuple[list[int], list[Any], list[Any]]:
    """A launch's arguments, for the kernel that `unpack_formats` has made."""
    scales = [tensors[n].scales for n in planes.scaled]
    codes = [as_packed(tensor).codes if n in planes.tensors else _whole(tensor) for n, tensor in enumerate(tensors)]
    quotients = [scalars[n] // divisor for n, divisor in planes.quotients]
    return [*addresses, *map(address_of, scales)], [*scalars, *quotients], [*codes, *scales]
