"""The `@jit` decorator, for functions that return a tile program (lazy) or are one (eager)."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any, cast

from corelane.dataflow.errors import ArgumentError, CompileError
from corelane.dataflow.frontend.constants import plain_constants
from corelane.dataflow.frontend.engine import source
from corelane.dataflow.frontend.engine.builder import caller_span, is_library
from corelane.dataflow.frontend.engine.frames import capture_annotation_scope
from corelane.dataflow.frontend.engine.values import describe
from corelane.dataflow.frontend.guards.guards import Guards
from corelane.dataflow.frontend.tile import calls, meshes, types
from corelane.dataflow.frontend.tile.program import PrimFunc, evaluated_annotations, span_of, trace
from corelane.dataflow.frontend.tile.signature import Actual, TensorType, Undeclared, ptr
from corelane.dataflow.ir import walk
from corelane.kernels.pickling import LikeAFunction
from corelane.polyhedral.derivation import identity
from corelane.runtime.dispatch.dispatcher import ABSENT, Dispatcher, Route, bound, plain_signature
from corelane.runtime.dispatch.dynamo import untraced
from corelane.runtime.dispatch.sizes import bind_sizes, evaluate
from corelane.runtime.dispatch.variants import SIMPLE, Variant, Variants, constants_key
from corelane.runtime.driver.distributed_memory import fitted, wanted_grid
from corelane.runtime.memory.tensors import TensorLayout, adopt, library_of, named_layout
from corelane.tile import inlining
from corelane.tile.kernels import JITKernel, Options


class JITFunction(LikeAFunction):
    """What both styles share: arguments matched to parameters, and caches that last while their guards hold."""

    is_lazy = True  # a call gives a kernel, and runs nothing
    signature: inspect.Signature
    _variants: Variants

    def __init__(self, function: FunctionType, options: Options) -> None:
        functools.update_wrapper(self, function)
        self.func, self.signature = function, inspect.signature(function)
        self._restart(options)

    def __repr__(self) -> str:
        return f"<tile function {self.func.__name__} at {span_of(self.func)}>"

    def using(self, **settings: Any) -> JITFunction:
        """The same function with some of the decorator's settings changed."""
        other = self._variant(settings)
        other._restart(self.options.changed(**settings))
        return other

    def _restart(self, options: Options) -> None:
        self.options, self._variants = options, Variants(self.func.__name__, span_of(self.func), [self.func])

    @untraced
    def compile(self, /, *args: Any, **kwargs: Any) -> JITKernel:
        """The kernel for these arguments."""
        variants = self._variants
        seen: dict[int, int] = {}
        values = (*args, *kwargs.values()) if kwargs else args
        call = constants_key(values, tuple(kwargs) if kwargs else None, seen)
        if (known := variants.calls.get(call)) and known[1].hold(seen):
            variants.streak = 0
            kernel: JITKernel = known[0]
            return kernel
        arguments = bound(self.func.__name__, self.signature.bind, args, kwargs)
        variant = variants.find(arguments, (), lambda: self._kernel(self._program(args, kwargs), arguments))
        kernel = cast(JITKernel, variant.compiled)
        if not (seen and kwargs):  # the guards number objects in the parameters' order
            variants.add_call(call, kernel, variant.guards)
        return kernel

    __call__ = compile

    def _kernel(self, program: PrimFunc, arguments: Mapping[str, object]) -> JITKernel:
        program = fitted(program, self.options.settings)
        kernel = program.kernel
        spans = [(type(launch), [s.span for s in walk.statements(launch.body)]) for launch in kernel.launches]
        text = identity(kernel) + repr((replace(program, kernel=replace(kernel, launches=()), again=None), spans))
        named = replace(program, constants=plain_constants(arguments))
        return self._variants.compile(text, lambda: self.options.kernel(named))

    def _program(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PrimFunc:
        with meshes.traced_for(wanted_grid(self.options.settings)), inlining.traced_for(self.options.settings, None):
            program = self.func(*args, **kwargs)
        if not isinstance(program, PrimFunc):
            raise CompileError(
                f"`{self.func.__name__}` returned {describe(program)}",
                span_of(self.func),
                "A @jit function returns a @T.prim_func, or has a `with T.Kernel(...)` of its own.",
            )
        return program

    def get_tir(self, /, *args: Any, **kwargs: Any) -> PrimFunc:
        return self.compile(*args, **kwargs).prim_func

    def par_compile(self, configs: Iterable[Any], num_workers: object = None) -> list[JITKernel]:
        """A kernel for each dict of keywords, or tuple of arguments."""
        return [self.compile(**each) if isinstance(each, Mapping) else self.compile(*each) for each in configs]

    def get_kernel_source(self, /, *args: Any, **kwargs: Any) -> str:
        return self.compile(*args, **kwargs).get_kernel_source()


class EagerFunction(Dispatcher, JITFunction):
    """Calling it runs it. Its tensors are declared in its signature, or by annotations in its body."""

    is_lazy = False
    _simple = SIMPLE | {types.dtype}

    def __init__(self, function: FunctionType, options: Options, annotated: Mapping[str, Any]) -> None:
        parameters, self._annotated = plain_signature(function, "a tile program").parameters, annotated
        in_body = _declarations(source.syntax(function))
        capture_annotation_scope(function)
        # A scalar is passed at launch if it is annotated with a type, and compiled in if not.
        scalars = {name for name, kind in annotated.items() if isinstance(kind, types.dtype)}
        scalars |= {
            name for name, kind in in_body.items() if isinstance(kind, ast.Attribute) and kind.attr in types.NAMES
        }
        self.at_launch = [name in scalars for name in parameters]
        self._declared = annotated.keys() | in_body.keys()
        JITFunction.__init__(self, function, options)

    def _restart(self, options: Options) -> None:
        super()._restart(options)
        Dispatcher.__init__(self, self.signature, self.at_launch, self._variants)

    def _check_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Keywords that name no parameter are values for T.const."""
        super()._check_call(args, {name: value for name, value in kwargs.items() if name in self._names})

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any], dry: bool = False) -> Any:
        if not inlining.is_inlined(args, kwargs):
            return super()._dispatch(args, kwargs, dry)
        calls.calling()
        named = {name: value for name, value in kwargs.items() if name in self._names}
        given = bound(self.__name__, self.signature.bind, args, named)
        kernel = self.compile(*map(inlining.stand_in, args), **{n: inlining.stand_in(x) for n, x in kwargs.items()})
        return inlining.inlined(kernel.executable, given, self.func.__module__)

    def _route(self, values: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Route, Guards]:
        kernel, guards = self._specialised(args, dict(kwargs))
        return kernel.executable.route(self._names, values), guards

    @untraced
    def compile(self, /, *args: Any, **kwargs: Any) -> JITKernel:
        """The kernel, which takes only the tensors and scalars. Sizes may be given by name in place of tensors."""
        self._renew_defaults()
        kernel: JITKernel = self._specialised(args, kwargs).compiled
        return kernel

    def _specialised(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Variant:
        constants = {name: kwargs.pop(name) for name in list(kwargs) if name not in self._names}
        arguments, layouts = bound(self.__name__, self.signature.bind_partial, args, kwargs), {}
        for (name, given), at_launch in zip(arguments.items(), self.at_launch, strict=True):
            if library_of(value := adopt(given)) and not at_launch:
                layouts[name] = named_layout(name, value)
                arguments[name] = Undeclared(name, Actual(*layouts[name][:3]))
            elif isinstance(given, TensorType):  # it stands for a tensor of that type
                shape, strides = evaluate(given.shape, {}), evaluate(given.strides, {})
                layouts[name] = TensorLayout(given.dtype.stored, shape, strides, "cpu", True)
                arguments[name] = Undeclared(name, Actual(*layouts[name][:3]))
            elif given is not None and (
                at_launch or isinstance(given, ptr) or (given is ABSENT and name in self._declared)
            ):
                arguments[name] = Undeclared(name, None)
            elif given is ABSENT:
                raise ArgumentError(f"{self.func.__name__}() needs a value for `{name}`", caller_span())
        fixed = {name: value for name, value in arguments.items() if not isinstance(value, Undeclared)}

        device = max((layout.device for layout in layouts.values()), key="cpu".__ne__, default="cpu")

        def fits(kernel: JITKernel) -> bool:
            try:  # one that fits serves, whatever values its dynamic sizes take
                bind_sizes([(p, layouts[p.name]) for p in kernel.prim_func.parameters if p.name in layouts], {})
            except ArgumentError:
                return False
            return kernel.prim_func.device in (None, device)

        def traced() -> JITKernel:
            with (
                meshes.traced_for(wanted_grid(self.options.settings)),
                inlining.traced_for(self.options.settings, device),
            ):
                return self._kernel(trace(self.func, arguments, self._annotated, constants), fixed | constants)

        return self._variants.find(fixed | constants, layouts, traced, fits, lambda kernel: not kernel.prim_func.peeked)


def _declarations(node: source.FunctionNode) -> dict[str, ast.expr]:
    """The annotations in a function's body that stand alone."""
    body = node.body if isinstance(node, ast.FunctionDef) else []
    found = (each for each in source.in_scope(body) if isinstance(each, ast.AnnAssign) and each.value is None)
    return {each.target.id: each.annotation for each in found if isinstance(each.target, ast.Name)}


def _is_eager(function: FunctionType) -> bool:
    node = source.find_syntax(function)
    if not isinstance(node, ast.FunctionDef):
        return False
    calls = [each.func for each in source.in_scope(node.body) if isinstance(each, ast.Call)]
    named = {call.attr if isinstance(call, ast.Attribute) else getattr(call, "id", "") for call in calls}
    return "Kernel" in named or not _declarations(node).keys().isdisjoint(inspect.signature(function).parameters)


def _users_locals() -> Mapping[str, Any]:
    frame = sys._getframe(1)
    while frame.f_back and is_library(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return frame.f_locals


def jit(func: Any = None, *, out_idx: int | Sequence[int] | None = None, **settings: Any) -> Any:
    """Compile a function for each set of constants that it is called with. The settings are those of `compile`."""
    options = Options.of(out_idx, **settings)
    if func is None:
        return functools.partial(jit, out_idx=out_idx, **settings)
    if isinstance(func, PrimFunc):
        return options.kernel(func)
    if not isinstance(func, FunctionType):
        raise CompileError("@jit goes on a function", caller_span(), "Name its settings: @jit(out_idx=[2]).")
    eager = _is_eager(func)
    annotated = evaluated_annotations(func, _users_locals()) if eager else func.__annotations__
    kinds = {
        n: kind for n, kind in annotated.items() if kind is ptr or isinstance(kind, TensorType | ptr | types.dtype)
    }
    if eager or any(isinstance(kind, TensorType) for kind in kinds.values()):
        return EagerFunction(func, options, kinds)
    return JITFunction(func, options)
