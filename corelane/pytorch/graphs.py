"""The back end for `torch.compile`: it swaps the nodes that it has kernels for, and leaves the rest to torch."""

from __future__ import annotations

import ctypes
import inspect
from collections.abc import Callable, Sequence
from functools import cache
from itertools import compress
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad

from corelane.dataflow.errors import ArgumentError, CapacityError
from corelane.pytorch import reports
from corelane.pytorch.epilogues import Epilogue, example, find_epilogue, name_of
from corelane.pytorch.replays import Replayer
from corelane.pytorch.routes import ROUTES, Declined, Replacement
from corelane.runtime.targets.host import launcher as host

_FORMULAS = 8  # a scalar in an epilogue is compiled in, so one that takes more values than this ends the fusion


class _Recomputed(torch.autograd.Function):
    """Our kernels going forward. Going backward, torch does the step again to differentiate it."""

    @staticmethod
    def forward(context: Any, site: CallSite, *inputs: Any) -> Tensor:
        context.site, context.inputs = site, [None if isinstance(x, Tensor) else x for x in inputs]
        context.save_for_backward(*(x if isinstance(x, Tensor) else None for x in inputs))
        return site.ours(inputs)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wanted, again = context.needs_input_grad[1:], torch.is_grad_enabled()
        with torch.enable_grad():
            # Views keep the inputs' history for a second derivative, and are distinct where one input leads to another.
            saved = zip(context.saved_tensors, context.inputs, strict=True)
            inputs = [other if x is None else x.view_as(x) for x, other in saved]
            sources, result = list(compress(inputs, wanted)), context.site.theirs(*inputs)
            found = iter(torch.autograd.grad(result, sources, gradient, create_graph=again, allow_unused=True))
        return None, *(next(found) if wants else None for wants in wanted)


_recomputed: Callable[..., Tensor] = _Recomputed.apply


class CallSite:
    """One call of our kernels in a graph, with the nodes that it replaces kept for when it declines."""

    def __init__(self, route: Replacement, head: fx.Node, epilogue: Epilogue) -> None:
        nodes = [head, *epilogue.views, *epilogue.steps]
        self.route, self.nodes, self._template = route, nodes, epilogue.template
        self.inputs = list(dict.fromkeys(n for node in nodes for n in node.all_input_nodes if n not in nodes))
        arguments = inspect.signature(route.run).bind(*head.args, **head.kwargs).arguments.values()
        self._operands = [self.inputs.index(n) for n in arguments if isinstance(example(n), Tensor)]
        self._formulas: dict[str, str] = {}
        self._too_large = ""  # why, once a kernel has not fitted: finding that out again would take a compile a call
        self.theirs = self._subgraph(nodes, None)
        self._routed = self._subgraph([head, *epilogue.views], epilogue)
        self.ours = Replayer(self._laid_out).run
        result = example(nodes[-1])
        # Later nodes were traced for torch's layout of the result, and may view it accordingly.
        self._order = sorted(range(result.ndim), key=lambda axis: -(_hint(result.stride(axis)) or 0))
        self._overwritten = [_is_overwritten(example(node)) for node in self.inputs]

    def _subgraph(self, nodes: Sequence[fx.Node], epilogue: Epilogue | None) -> Callable[..., Tensor]:
        graph = fx.Graph()
        copies = {node: graph.placeholder(f"input{n}") for n, node in enumerate(self.inputs)}
        extras: dict[str, Any] = {}
        if epilogue and epilogue.steps:
            formula = graph.call_function(_named(self._formula), tuple(copies[node] for node in epilogue.scalars))
            extras = {"formula": formula, "residual": epilogue.residual and copies[epilogue.residual]}
        for node in nodes:
            copies[node] = copy = graph.node_copy(node, copies.__getitem__)
            if epilogue and node is nodes[0]:
                copy.op, copy.target, copy.kwargs = "call_function", self.route.run, {**copy.kwargs, **extras}
        graph.output(copies[nodes[-1]])
        forward: Callable[..., Tensor] = fx.GraphModule({}, graph).forward
        return forward

    def _formula(self, *scalars: float) -> str:
        if (key := repr(scalars)) not in self._formulas:  # as numbers, 0.0 and -0.0 would be one key
            if len(self._formulas) == _FORMULAS:
                raise Declined("a scalar in its activation keeps changing")
            self._formulas[key] = self._template.format(*scalars)
        return self._formulas[key]

    def _laid_out(self, inputs: tuple[Any, ...]) -> Tensor:
        """The result in torch's layout. It is detached because autograd allows less with a view."""
        result, order = self._routed(*inputs), self._order
        if order == sorted(order):
            return result.contiguous().detach()
        return result.permute(order).contiguous().permute([order.index(n) for n in range(len(order))]).detach()

    def _run(self, inputs: tuple[Any, ...]) -> Tensor:
        if self._too_large:
            raise Declined(self._too_large)
        if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
            raise Declined("it is inside a transform of torch.func, or forward-mode differentiation")
        if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
            kept = (x.clone() if changes else x for x, changes in zip(inputs, self._overwritten, strict=True))
            return _recomputed(self, *kept)
        return self.ours(inputs)

    def __call__(self, *inputs: Any) -> Tensor:
        reason = None
        try:
            result = self._run(inputs)
        except (Declined, ArgumentError, CapacityError) as refusal:
            reason = getattr(refusal, "message", str(refusal))
            if isinstance(refusal, CapacityError):
                self._too_large = reason
            result = self.theirs(*inputs)  # if the call is really wrong, torch says so in its own words
        for report in reports.OPEN:
            work = self.route.work([inputs[n] for n in self._operands], result)
            report.add(self.route.name, reason is None, work, reason or "")
        return result


def _named(method: Callable[..., Any]) -> Callable[..., Any]:
    """A plain function, which is all that a graph's generated code can refer to."""

    def call(*args: Any) -> Any:
        return method(*args)

    return call


def _hint(size: Any) -> int | None:
    """What a size was when it was traced, unless it depends on data."""
    hint: int | None = size if isinstance(size, int) else size.node.hint
    return hint


def _is_overwritten(value: object) -> bool:
    """Whether the graph writes to this example. torch might not have saved it for the backward pass, and we do."""
    return isinstance(value, Tensor) and not value.is_inference() and value._version > 0


def _reshaped_in_place(graph: fx.Graph) -> set[int]:
    """The ids of the examples that `t_` and its like have changed, so that they no longer describe their nodes."""

    def reshapes(node: fx.Node) -> bool:
        operator = getattr(torch.ops.aten, name_of(node), None) if name_of(node).endswith("_") else None
        overloads = [getattr(operator, name) for name in operator.overloads()] if operator else []
        return any(torch.Tag.inplace_view in overload.tags for overload in overloads)

    return {id(example(node.args[0])) for node in graph.nodes if node.args and reshapes(node)}


def _suits(route: Replacement, node: fx.Node) -> bool:
    """Whether the node has plain tensors, all floats being of the result's type, and arguments that the route knows."""
    result = example(node)
    tensors = [x for x in (result, *map(example, node.all_input_nodes)) if isinstance(x, Tensor)]
    plain = all(
        type(x) is FakeTensor and x.layout == torch.strided and x.device.type in ("cpu", "cuda") for x in tensors
    )
    if not isinstance(result, Tensor) or not plain or not result.is_floating_point():
        return False
    if any(_hint(stride) is None for stride in result.stride()):
        return False
    try:
        inspect.signature(route.run).bind(*node.args, **node.kwargs)
    except TypeError:
        return False
    converts = node.kwargs.get("dtype") is not None
    return converts or all(x.dtype == result.dtype for x in tensors if x.is_floating_point())


@cache
def _torchs_team() -> int | None:
    """The entry to the OpenMP that torch is linked with, if it has one."""
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return entry and ctypes.cast(entry, ctypes.c_void_p).value


def backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """Pass it, or its name "corelane", as `torch.compile`'s `backend`."""
    graph, sites, taken = module.graph, set[fx.Node](), set[fx.Node]()
    stale = _reshaped_in_place(graph)
    has_duals = any(name_of(node) == "_enter_dual_level" for node in graph.nodes)  # which no site could notice
    for node in [] if has_duals else list(graph.nodes):
        route = ROUTES.get(node.target) if node.op in ("call_function", "call_method") else None
        if route is None or node in taken or not _suits(route, node):
            continue
        site = CallSite(route, node, find_epilogue(node) if route.has_epilogue else Epilogue())
        if any(id(example(each)) in stale for each in (*site.nodes, *site.inputs)):
            continue
        last = site.nodes[-1]
        with graph.inserting_before(last):
            call = graph.call_function(_named(site), tuple(site.inputs))
        call.meta.update(last.meta)
        last.replace_all_uses_with(call)
        for old in reversed(site.nodes):
            graph.erase_node(old)
        sites.add(call)
        taken.update(site.nodes)
    module.recompile()

    def run(*inputs: Any) -> Any:
        token = host.team.set(_torchs_team() if torch.get_num_threads() > 1 else None)
        try:
            return reports.Counting(module, sites).run(*inputs) if reports.OPEN else module.forward(*inputs)
        finally:
            host.team.reset(token)

    return run
