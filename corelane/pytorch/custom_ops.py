"""Kernels as torch operators, which `torch.compile` and autograd can see."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.kernels.explicit import Kernel, results_of
from corelane.runtime.dispatch.variants import remember
from corelane.runtime.memory.storage import versioned
from corelane.tuning.decorator import Tuned

_SCHEMA_TYPES = {"int": "SymInt", "float": "float", "bool": "bool", "str": "str"}


def _schema_type(parameter: inspect.Parameter) -> str:
    """Parameters are tensors unless their annotation or default says otherwise."""
    said = getattr(parameter.annotation, "__name__", parameter.annotation)
    tensor = "Tensor?" if parameter.default is None else "Tensor"
    return _SCHEMA_TYPES.get(said) or _SCHEMA_TYPES.get(type(parameter.default).__name__, tensor)


def _tensor_count(types: Sequence[str]) -> int:
    return sum(type.startswith("Tensor") for type in types)


def _has_gradient(value: Tensor | None) -> bool:
    return value is not None and value.is_floating_point()


def _has_tangent(value: object) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None  # type: ignore[no-untyped-call]


def _as_declared(name: str, made: list[Tensor], declared: list[Tensor]) -> list[Tensor]:
    """A tile program's results in the layouts that `outputs` gave, which are what a compiled graph counts on."""
    found, wanted = ([(x.dtype, tuple(x.shape)) for x in group] for group in (made, declared))
    if found != wanted:
        raise ArgumentError(f"the kernel of {name} gave {found}, and the operator is to give {wanted}", caller_span())
    return [x if x.stride() == empty.stride() else empty.copy_(x) for x, empty in zip(made, declared, strict=True)]


def _versions(tensors: Sequence[Tensor | None]) -> list[int]:
    return [x._version for x in tensors if x is not None and not x.is_inference()]


def _define(name: str, kernel: Callable[..., Any], types: Sequence[str], outputs: Callable[..., Any]) -> Any:
    """An operator that gives a list of tensors."""
    count = _tensor_count(types)
    is_explicit = isinstance(kernel.function if isinstance(kernel, Tuned) else kernel, Kernel)
    innocent: dict[object, None] = {}  # the kinds of call that have written to no input

    def run(*args: Any) -> list[Tensor]:
        kind = tuple((x.dtype, x.shape) if isinstance(x, Tensor) else x for x in args)
        if is_new := kind not in innocent:  # an alias costs as much as a launch, so each kind of call gets them once
            args = tuple(versioned(x) if isinstance(x, Tensor) else x for x in args)
        results, versions = results_of(outputs(*args)), _versions(args[:count])
        if is_explicit:
            kernel(*args[:count], *results, *args[count:])
        else:
            results = _as_declared(name, results_of(kernel(*args)), results)
        if _versions(args[:count]) != versions:  # a compiled graph would drop the write, or move it
            raise ArgumentError(f"the kernel of {name} writes to an input, which an operator may not", caller_span())
        if is_new:
            remember(innocent, kind, None)
        return results

    def each_in_turn(batch: Any, axes: Sequence[int | None], *args: Any) -> tuple[list[Tensor], int]:
        if not batch.batch_size:
            raise ArgumentError(f"{name} cannot be mapped over an empty batch", caller_span())
        items = [
            operator(*(x if axis is None else x.select(axis, n) for x, axis in zip(args, axes, strict=True)))
            for n in range(batch.batch_size)
        ]
        return list(map(torch.stack, zip(*items, strict=True))), 0

    schema = f"({', '.join(f'{type} a{n}' for n, type in enumerate(types))}) -> Tensor[]"
    operator = torch.library.custom_op(name, run, mutates_args=(), schema=schema)
    operator.register_fake(lambda *args: results_of(outputs(*args)))
    operator.register_vmap(each_in_turn)
    return operator


def custom_op(
    name: str, kernel: Callable[..., Any], outputs: Callable[..., Any], *, backward: Callable[..., Any] | None = None
) -> Callable[..., Any]:
    """Register a kernel as the operator `namespace::name`, and give a function that calls it.

    `outputs` has the operator's signature, tensors first, and returns empty results. An explicit kernel is called with
    the input tensors, the results and the other arguments; a tile program, with the arguments. `backward` is called
    the same way: its inputs are the results' gradients and then the inputs, and it gives each float input's gradient.
    """
    signature = inspect.signature(outputs)
    types = [_schema_type(parameter) for parameter in signature.parameters.values()]
    count = _tensor_count(types)
    if name.count("::") != 1 or _tensor_count(types[:count]) < count:
        raise ArgumentError("an operator is named `namespace::name`, and takes its tensors first", caller_span())
    forward = _define(name, kernel, types, outputs)
    if backward is not None:
        _attach(forward, f"{name}_backward", backward, types)
    defaults = tuple(parameter.default for parameter in signature.parameters.values())
    names = tuple(signature.parameters)

    def call(*args: Any, **kwargs: Any) -> Any:
        rest = [
            kwargs.pop(key, default) for key, default in zip(names[len(args) :], defaults[len(args) :], strict=True)
        ]
        if kwargs or len(args) > len(names) or any(value is inspect.Parameter.empty for value in rest):
            raise ArgumentError(f"{name} takes {signature}", caller_span())
        if forward_ad._current_level >= 0 and any(map(_has_tangent, (*args, *rest))):  # torch would give zeros
            raise ArgumentError(f"{name} has no forward-mode derivative", caller_span())
        results = forward(*args, *rest)
        return results[0] if len(results) == 1 else tuple(results)

    return call


def _attach(forward: Any, name: str, kernel: Callable[..., Any], types: Sequence[str]) -> None:
    count = _tensor_count(types)
    operators: dict[int, Any] = {}  # by the number of results, which is first known when the operator runs

    def save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.save_for_backward(*inputs[:count])
        ctx.others, results = inputs[count:], len(output)

        def gradients(*args: Any) -> list[Tensor]:
            return [x.new_empty(x.shape) for x in args[results : results + count] if _has_gradient(x)]

        if results not in operators:
            operators[results] = _define(name, kernel, ["Tensor"] * results + list(types), gradients)

    def differentiate(ctx: Any, incoming: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        found = iter(operators[len(incoming)](*(x.contiguous() for x in incoming), *tensors, *ctx.others))
        return *(next(found) if _has_gradient(x) else None for x in tensors), *[None] * len(ctx.others)

    forward.register_autograd(differentiate, setup_context=save)
