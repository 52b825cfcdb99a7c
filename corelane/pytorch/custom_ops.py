"""Kernels as torch operators, which `torch.compile` and autograd can see."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.builder import caller_span
from corelane.kernels import Kernel, results_of

_SCHEMA_TYPES = {"int": "SymInt", "float": "float", "bool": "bool", "str": "str"}


def _schema_type(parameter: inspect.Parameter) -> str:
    """Parameters are tensors unless their annotation or default says otherwise."""
    said = getattr(parameter.annotation, "__name__", parameter.annotation)
    return _SCHEMA_TYPES.get(said) or _SCHEMA_TYPES.get(type(parameter.default).__name__, "Tensor")


def _define(name: str, kernel: Callable[..., Any], types: Sequence[str], outputs: Callable[..., Any]) -> Any:
    """An operator that gives a list of tensors."""

    def run(*args: Any) -> list[Tensor]:
        if not isinstance(kernel, Kernel):  # a tile program makes its own results
            return results_of(kernel(*args))
        results, count = results_of(outputs(*args)), types.count("Tensor")
        kernel(*args[:count], *results, *args[count:])
        return results

    schema = f"({', '.join(f'{type} a{n}' for n, type in enumerate(types))}) -> Tensor[]"
    operator = torch.library.custom_op(name, run, mutates_args=(), schema=schema)
    operator.register_fake(lambda *args: results_of(outputs(*args)))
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
    count = types.count("Tensor")
    if name.count("::") != 1 or set(types[:count]) - {"Tensor"}:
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
        if kwargs or any(value is inspect.Parameter.empty for value in rest):
            raise ArgumentError(f"{name} takes {signature}", caller_span())
        results = forward(*args, *rest)
        return results[0] if len(results) == 1 else tuple(results)

    return call


def _attach(forward: Any, name: str, kernel: Callable[..., Any], types: Sequence[str]) -> None:
    count = types.count("Tensor")
    operators: dict[int, Any] = {}  # by the number of results, which is first known when the operator runs

    def remember(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.save_for_backward(*inputs[:count])
        ctx.others, results = inputs[count:], len(output)

        def gradients(*args: Any) -> list[Tensor]:
            return [x.new_empty(x.shape) for x in args[results : results + count] if x.is_floating_point()]

        if results not in operators:
            operators[results] = _define(name, kernel, ["Tensor"] * results + list(types), gradients)

    def differentiate(ctx: Any, incoming: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        found = iter(operators[len(incoming)](*(x.contiguous() for x in incoming), *tensors, *ctx.others))
        return *(next(found) if x.is_floating_point() else None for x in tensors), *[None] * len(ctx.others)

    forward.register_autograd(differentiate, setup_context=remember)
