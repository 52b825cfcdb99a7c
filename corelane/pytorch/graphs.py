"""The back end for `torch.compile`: it swaps the nodes that it has kernels for, and leaves the rest to torch."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable, Sequence
from functools import cache
from itertools import compress
from typing import Any

import torch
from torch import Tensor, fx
from torch.autograd import forward_ad

from corelane.dataflow.errors import ArgumentError, CapacityError, CompileError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.pytorch import reports
from corelane.pytorch.epilogues import Epilogue, find_epilogue
from corelane.pytorch.matching import Match, match_at
from corelane.pytorch.nodes import example, reshaped_in_place
from corelane.pytorch.routes import Declined
from corelane.runtime.dispatch.replays import Replayer
from corelane.runtime.memory.storage import check_storage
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
            inputs = [other if x is None else _whole(x).view_as(x) for x, other in saved]
            sources, result = list(compress(inputs, wanted)), context.site.theirs(*inputs)
            found = iter(torch.autograd.grad(result, sources, gradient, create_graph=again, allow_unused=True))
        return None, *(next(found) if wants else None for wants in wanted)


_recomputed: Callable[..., Tensor] = _Recomputed.apply


class CallSite:
    """One call of our kernels in a graph, with the nodes that it replaces kept for when it declines."""

    def __init__(self, match: Match, epilogue: Epilogue) -> None:
        nodes = [*match.nodes, *epilogue.views, *epilogue.steps]
        self.route, self.nodes, self._template = match.route, nodes, epilogue.template
        self.inputs = list(dict.fromkeys(n for node in nodes for n in node.all_input_nodes if n not in nodes))
        # An operand that the site converts for itself has the shape of the input that it comes from.
        operands = [n for n in match.arguments.values() if isinstance(example(n), Tensor)]
        self._operands = [self.inputs.index(n.args[0] if n in nodes else n) for n in operands]
        self._formulas: dict[str, str] = {}
        self._failure = ""  # why, once a kernel has not compiled: finding that out again would take a compile a call
        self.theirs = self._subgraph(nodes[-1], None, epilogue)
        self._routed = self._subgraph([*match.nodes, *epilogue.views][-1], match, epilogue)
        self.ours: Callable[[tuple[Any, ...]], Tensor] = Replayer(self._laid_out).run
        result = example(nodes[-1])
        # Later nodes were traced for torch's layout of the result, and may view it accordingly.
        self._order = sorted(range(result.ndim), key=lambda axis: -_hint(result.stride(axis)))
        self._overwritten = [_is_overwritten(example(node)) for node in self.inputs]

    def _subgraph(self, last: fx.Node, match: Match | None, epilogue: Epilogue) -> Callable[..., Tensor]:
        """The node as a function of the inputs. A call of the route takes the place of a match."""
        graph = fx.Graph()
        copies = {
            node: graph.call_function(_whole, (graph.placeholder(f"input{n}"),)) for n, node in enumerate(self.inputs)
        }

        def copied(node: fx.Node) -> fx.Node:
            if node not in copies:
                copies[node] = graph.node_copy(node, copied)
            return copies[node]

        if match:
            arguments = dict(match.arguments)
            if epilogue.steps:
                formula = graph.call_function(_named(self._formula), tuple(map(copied, epilogue.scalars)))
                copies[formula] = formula
                arguments |= {"formula": formula, "residual": epilogue.residual}
            copies[match.nodes[-1]] = graph.call_function(self.route.run, (), fx.map_arg(arguments, copied))
        graph.output(copied(last))
        forward: Callable[..., Tensor] = fx.GraphModule({}, graph).forward
        return forward

    def _formula(self, *scalars: float) -> str:
        if (key := repr(scalars)) not in self._formulas:  # as numbers, 0.0 and -0.0 would be one key
            if len(self._formulas) == _FORMULAS:
                raise Declined("a scalar in its activation keeps changing")
            self._formulas[key] = self._template.format(*scalars)
        return self._formulas[key]

    def _laid_out(self, *inputs: Any) -> Tensor:
        """The result in torch's layout. It is detached because autograd allows less with a view."""
        result, order = self._routed(*inputs), self._order
        if order == sorted(order):
            return result.contiguous().detach()
        return result.permute(order).contiguous().permute([order.index(n) for n in range(len(order))]).detach()

    def _run(self, inputs: tuple[Any, ...]) -> Tensor:
        if self._failure:
            raise Declined(self._failure)
        if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
            raise Declined("it is inside a transform of torch.func, or forward-mode differentiation")
        if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
            kept = (_whole(x).clone() if changes else x for x, changes in zip(inputs, self._overwritten, strict=True))
            return _recomputed(self, *kept)
        return self.ours(inputs)

    def __call__(self, *inputs: Any) -> Tensor:
        reason = None
        try:
            result = self._run(inputs)
        except (Declined, ArgumentError, CapacityError, CompileError) as refusal:
            reason = getattr(refusal, "message", str(refusal))
            if isinstance(refusal, CapacityError | CompileError):
                self._failure = reason
        if reason is not None:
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


def _whole(value: Any) -> Any:
    """The value, unless it is a tensor that torch could not copy or compute with either."""
    if isinstance(value, Tensor):
        check_storage(value)
    return value


def _hint(size: Any) -> int:
    """What a size was when it was traced."""
    if not isinstance(size, int) and (size := size.node.hint) is None:
        raise Declined("its layout depends on data")
    return int(size)


def _is_overwritten(value: object) -> bool:
    """Whether the graph writes to this example. torch might not have saved it for the backward pass, and we do."""
    return isinstance(value, Tensor) and not value.is_inference() and value._version > 0


def _site_at(node: fx.Node, stale: set[int]) -> CallSite | None:
    try:
        if (match := match_at(node)) is None:
            return None
        site = CallSite(match, find_epilogue(node) if match.route.has_epilogue else Epilogue())
    except Exception:  # a graph may hold anything, and torch can run what we cannot read. Nothing has been changed yet
        return None
    return None if any(id(example(each)) in stale for each in (*site.nodes, *site.inputs)) else site


@cache
def _torchs_team() -> int | None:
    """The entry to the OpenMP that torch is linked with, if it has one."""
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return entry and ctypes.cast(entry, ctypes.c_void_p).value


def backend(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """Pass it, or its name "corelane", as `torch.compile`'s `backend`."""
    graph, sites, taken = module.graph, set[fx.Node](), set[fx.Node]()
    for node in graph.find_nodes(op="call_function", target=operator.pow):
        if isinstance(node.args[0], int | float) and node.args[0] < 0:  # fx would write (-2) ** x as -2 ** x
            node.target = _named(operator.pow)
    stale = reshaped_in_place(graph)
    has_duals = any("_enter_dual_level" in str(node.target) for node in graph.nodes)  # which no site could notice
    for node in [] if has_duals else list(graph.nodes):
        if node in taken or (site := _site_at(node, stale)) is None:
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
        except ArgumentError as error:
            error.span = caller_span()  # and not a line of the graph's generated code
            raise
        finally:
            host.team.reset(token)

    return run
