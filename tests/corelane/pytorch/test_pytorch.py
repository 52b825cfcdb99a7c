import math
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from commands import in_process
from torch.autograd import forward_ad

import corelane as cl
from corelane import ops
from corelane.pytorch import custom_op, report
from examples.elementwise import multiply_add
from examples.tile_gemm import gemm


@pytest.fixture(autouse=True, params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    """Where new tensors go. Each test also starts with no compiled graphs."""
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.device("cuda") if request.param == "cuda" else nullcontext():
        yield request.param


# For tests that lean on what torch itself does only there, such as products of integers.
cpu_only = pytest.mark.parametrize("device", ["cpu"], indirect=True)


def both(function, *args, **options):
    """The report of a compiled run, once its result has been compared with an eager one's."""
    with report() as counted:
        got = torch.compile(function, backend="corelane", fullgraph=True, **options)(*(x.clone() for x in args))
    torch.testing.assert_close(got, function(*(x.clone() for x in args)), rtol=1e-4, atol=1e-4)
    return [line.split()[:2] for line in str(counted).splitlines()[1:-1]], counted


def spelled_out_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def test_an_activation_and_a_residual_are_fused_however_they_are_spelled():
    def layer(x, weight, bias):
        hidden = torch.addmm(bias, x.view(-1, 24), weight).view(x.shape)
        return x + F.dropout(spelled_out_gelu(hidden), 0.1, False)

    rows, counted = both(layer, torch.randn(2, 9, 24), torch.randn(24, 24), torch.randn(24), dynamic=True)
    assert rows == [["linear", "Corelane"]] and counted.share == 1


def test_a_value_that_is_needed_later_or_changed_meanwhile_is_not_fused():
    def needed(x, weight):
        hidden = F.linear(x, weight)
        return F.relu(hidden), hidden

    def changed(x, weight):
        hidden = F.linear(x, weight)
        x.mul_(2)
        return hidden + x

    for function, left in ((needed, "relu"), (changed, "add")):
        assert [left, "torch"] in both(function, torch.randn(18, 24), torch.randn(24, 24))[0]


@cpu_only
def test_no_spelling_of_a_write_is_overlooked_by_fusion():
    def remainder(x):
        x %= 2

    writes = (
        remainder,
        lambda x: F.relu(x, True),
        lambda x: torch.ops.aten.mul_.Tensor(x, x),
        lambda x: F.batch_norm(x * 2, x[0], x[1], training=True),
        lambda x: F.embedding(torch.arange(3), x, max_norm=0.1),
    )

    def layers(x, weight):
        results = []
        for write in writes:
            hidden = F.linear(own := x.clone(), weight)
            write(own)
            results.append(hidden.relu())
        return results

    both(layers, torch.randn(18, 24), torch.randn(24, 24))


@torch.library.custom_op("tests::relu", mutates_args=())
def tripled(x: torch.Tensor) -> torch.Tensor:
    return x * 3


tripled.register_fake(torch.empty_like)


def test_steps_that_only_look_like_an_epilogue_or_reshape_in_place():
    def layers(x, weight):
        turned = F.linear(x, weight)
        flat = turned.view(-1) * 1
        named, keyword = torch.ops.tests.relu(F.linear(x, weight)), torch.pow(F.linear(x, weight), exponent=2)
        return flat, turned.t_(), named, keyword, F.linear(x[None], weight).detach_()

    both(layers, torch.randn(18, 24), torch.randn(24, 24))


def test_methods_that_are_called_by_their_special_names_are_left_to_torch():
    def layer(x, weight):
        hidden = F.linear(x, weight).__iadd__(x)
        return hidden.__gt__(9).__and__(x.__ne__(0)), hidden.__getitem__(0), F.linear(x, weight).__eq__(0)

    assert ["linear", "Corelane"] in both(layer, torch.randn(18, 24), torch.randn(24, 24))[0]


def test_every_spelling_of_a_reshape_in_place_is_noticed():
    def layers(x, weight):
        first, second = F.linear(x, weight), F.linear(x, weight)
        flat = first.view(-1) + second.view(-1)
        torch.ops.aten.t_.default(first)
        return flat, first, torch.ops.aten.transpose_(second, 0, 1)

    both(layers, torch.randn(18, 24), torch.randn(24, 24))


def test_a_node_that_the_analysis_fails_on_is_left_to_torch(monkeypatch):
    monkeypatch.setattr("corelane.pytorch.graphs.find_epilogue", lambda node: node.no_such_field)
    rows = both(lambda x, weight: F.gelu(F.linear(x, weight)), torch.randn(18, 24), torch.randn(24, 24))[0]
    assert rows == [["linear", "torch"], ["gelu", "Corelane"]]


@cpu_only
def test_neither_counting_nor_generated_code_changes_a_result():
    def function(x):
        return torch.cond(x.sum() < 0, torch.sin, torch.cos, (x,)), (-2) ** x

    both(function, x := torch.arange(4.0))
    torch.testing.assert_close(torch.compile(function, backend="corelane")(x), function(x))


def inverse_rms(x, dim=-1):
    return torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + 1e-3)


def test_an_rms_norm_is_one_kernel_however_it_is_spelled():
    def norms(x, weight):
        return (
            weight * (x * inverse_rms(x)).to(x.dtype),
            (x * inverse_rms(x.float())).type_as(x) * weight,
            torch.rsqrt(1e-3 + torch.mean(x * x, [1], True)) * x,
        )

    x, weight = torch.randn(18, 24), torch.randn(24)
    assert both(norms, x, weight, dynamic=True)[0] == [["rms_norm", "Corelane"]]
    versions = norms, torch.compile(norms, backend="corelane")
    inputs = x.requires_grad_(), weight.requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(sum(each(*inputs)).sin().sum(), inputs) for each in versions))


def test_what_only_looks_like_an_rms_norm_keeps_its_meaning():
    def norms(x, other):
        narrow = x.bfloat16()
        wide, early, row = narrow.float(), inverse_rms(own := x.clone()), x[0] * inverse_rms(x[0])
        narrow.add_(1), own.add_(1)
        changed = own * early, narrow * inverse_rms(wide)
        weighted = x * inverse_rms(x) * other[:, :1], x * inverse_rms(x) * other[0].double(), row * row
        return changed, weighted, x * inverse_rms(x, 0), other * inverse_rms(x)

    both(norms, torch.randn(24, 24), torch.randn(24, 24))


def test_an_epilogue_keeps_torchs_special_values():
    def layer(x, weight, factor):
        return (1 / (F.linear(x, weight) * factor)) ** 0.5

    compiled, x, weight = torch.compile(layer, backend="corelane", dynamic=True), torch.ones(2, 3), torch.ones(4, 3)
    for factor in (0.0, -0.0):
        torch.testing.assert_close(compiled(x, weight, factor), layer(x, weight, factor), equal_nan=True)


def test_a_kernel_that_does_not_fit_is_left_to_torch():
    counted = both(lambda q: F.scaled_dot_product_attention(q, q, q), torch.randn(1, 1, 2, 20000))[1]
    assert "bytes of local memory" in str(counted)


@cpu_only
def test_what_is_left_to_torch_is_reported_with_its_reason():
    def mixed(x, kernel):
        return F.layer_norm(F.conv1d(x, kernel), (4, 6)).softmax(-1), x.long() @ x.long().mT

    rows, counted = both(mixed, torch.randn(2, 3, 8), torch.randn(4, 3, 3))
    assert sorted(row for row in rows if row[0] != "long") == [
        ["conv1d", "torch"],
        ["layer_norm", "torch"],
        ["matmul", "torch"],
        ["softmax", "Corelane"],
    ]
    assert "it spans several dimensions" in str(counted) and 0 < counted.share < 0.5


@cpu_only
def test_attention_keeps_torchs_layout_and_alignment():
    def attend(q, k):
        return F.scaled_dot_product_attention(q, k, k, is_causal=True).view(-1)

    assert both(attend, torch.randn(1, 2, 5, 16), torch.randn(1, 2, 9, 16))[1].share == 1


def test_gradients_flow_through_our_kernels():
    model = torch.nn.Sequential(torch.nn.Linear(24, 24), torch.nn.GELU(), torch.nn.LayerNorm(24))
    x, gradients = torch.randn(18, 24), []
    with report() as counted:
        for version in (model, torch.compile(model, backend="corelane")):
            gradients.append(torch.autograd.grad(version(x).mul_(x).sum(), list(model.parameters())))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    assert counted.share == 1


def penalised(function, x, weight):
    (slope,) = torch.autograd.grad(loss := function(x, weight).sum(), x, create_graph=True)
    return torch.autograd.grad(loss + slope.square().sum(), (x, weight))


def tangent(function, x, weight):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x.detach(), x.detach()), weight.detach())).tangent


@pytest.mark.parametrize("derivative", [penalised, tangent])
def test_second_and_forward_derivatives_are_torchs(derivative):
    def layer(x, weight):
        residual = x * x
        hidden = F.gelu(F.linear(x, weight)) + residual
        return hidden + residual.add_(1)  # which torch has not saved

    inputs = torch.randn(18, 24, requires_grad=True), torch.randn(24, 24, requires_grad=True)
    got = derivative(torch.compile(layer, backend="corelane", fullgraph=True), *inputs)
    torch.testing.assert_close(got, derivative(layer, *inputs), rtol=1e-3, atol=1e-2)


@cpu_only
def test_a_kernel_or_an_operation_in_a_compiled_function_is_not_traced():
    def function(x):
        multiply_add(x + 1, x, x, out := torch.empty(5, 6))
        return ops.softmax(out) * 2

    x, graphs = torch.randn(5, 6), []
    compiled = torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)
    before = torch._dynamo.utils.counters["frames"]["total"]
    for _ in range(3):
        torch.testing.assert_close(compiled(x), ((x + 1) * x + x).softmax(-1) * 2)
    # A dozen frames or so, by the order of imports. Tracing our compiler would take hundreds.
    assert len(graphs) == 2 and torch._dynamo.utils.counters["frames"]["total"] - before < 40


@pytest.mark.slow
def test_a_language_model_generates_torchs_tokens_without_compiling_for_each(monkeypatch):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=300, n_embd=64, n_layer=2, n_head=2, initializer_range=0.3)
    from examples.generate import generate

    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.randint(300, (1, 7))
    compiled = torch.compile(model, backend="corelane")
    generate(compiled, prompt, 5)
    monkeypatch.setattr("corelane.tile.functions.trace", None)  # compiling a kernel again would fail
    with torch.compiler.set_stance("fail_on_recompile"), report() as counted:
        tokens, logits = generate(compiled, prompt, 70)
    want_tokens, want_logits = generate(model, prompt, 70)
    assert tokens == want_tokens and counted.share > 0.95
    torch.testing.assert_close(logits, want_logits, rtol=0, atol=1e-3)


@cpu_only
@pytest.mark.slow
def test_the_examples_block_is_drawn_on_a_wormhole(tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=8, n_embd=32, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    from examples import generate

    view = ["view", "--mesh", "wormhole", "-o", tmp_path / "block.html"]
    assert in_process(*view, generate.__file__, "--block", "--model", tmp_path) == 0
    said, page = capsys.readouterr().out, (tmp_path / "block.html").read_text()
    assert "Passed" in said and said.count("cores of Tenstorrent Wormhole n150: proved") == 6
    assert all(f"{name}_kernel" in page for name in ("norm", "product", "attention"))


@cl.kernel(grid=(1, 1))
def multiply_add_backward(incoming, a, b, c, da, db, dc, block=None):
    @cl.compute
    def gradients():
        for i, j in cl.parallel(*a.shape):
            da[i, j], db[i, j], dc[i, j] = incoming[i, j] * b[i, j], incoming[i, j] * a[i, j], incoming[i, j]


def test_an_explicit_kernel_as_an_operator_with_a_backward_kernel():
    fused = custom_op(
        "tests::multiply_add", multiply_add, lambda a, b, c: a.new_empty(a.shape), backward=multiply_add_backward
    )
    inputs = [torch.randn(5, 6, requires_grad=True) for _ in range(3)]
    want = (inputs[0] * inputs[1] + inputs[2]).sin().sum()
    got = torch.compile(lambda *x: fused(*x).sin().sum(), backend="aot_eager", fullgraph=True)(*inputs)
    torch.testing.assert_close((got, torch.autograd.grad(got, inputs)), (want, torch.autograd.grad(want, inputs)))
    assert set(torch.library.opcheck(torch.ops.tests.multiply_add.default, tuple(inputs)).values()) == {"SUCCESS"}


def test_a_tile_program_as_an_operator():
    product = custom_op("tests::gemm", gemm, lambda a, b, bm=16, bn=16: a.new_empty(a.shape[0], b.shape[1]))
    a, b = torch.randn(20, 30), torch.randn(30, 10)
    got = torch.compile(lambda a, b: product(a, b, bn=8) + 1, backend="corelane", fullgraph=True)(a, b)
    torch.testing.assert_close(got, a @ b + 1)
    with pytest.raises(cl.ArgumentError, match="tests::gemm takes"):
        product(a)


def test_an_operator_is_held_to_what_it_declares():
    a, b = torch.randn(20, 30), torch.randn(30, 10)
    turned = custom_op("tests::turned", gemm, lambda a, b, bm=16, bn=8: a.new_empty(10, 20).T)(a, b)
    torch.testing.assert_close(turned, (a @ b).T.contiguous().T, check_stride=True)
    with pytest.raises(cl.ArgumentError, match=r"is to give .*\(2, 2\)"):
        custom_op("tests::small", gemm, lambda a, b, bm=16, bn=8: a.new_empty(2, 2))(a, b)


@cl.kernel(grid=(1, 1))
def doubled(x, copy, out, factor=2):
    @cl.compute
    def write():
        for i in cl.parallel(x.shape[0]):
            out[i] = x[i] * factor
            if copy is not None:
                copy[i] = x[i]


def test_a_tuned_operator_with_an_optional_tensor_that_it_may_not_write():
    def backward(incoming, x, copy):
        return incoming * 2

    tuned, x = cl.autotune()(doubled), torch.ones(4, requires_grad=True)
    operator = custom_op("tests::doubled", tuned, lambda x, copy=None: torch.empty_like(x), backward=backward)
    assert operator(x).tolist() == torch.autograd.grad(operator(x).sum(), x)[0].tolist() == [2] * 4
    with pytest.raises(cl.ArgumentError, match="writes to an input"):
        operator(x, torch.zeros(4))


def test_repeated_calls_are_replayed_only_while_they_are_alike(monkeypatch):
    def layer(x, weight, residual):
        return F.layer_norm(F.linear(x, weight) + residual, (8,)) @ weight[:, ::2]  # the last operand is copied

    compiled, weight = torch.compile(layer, backend="corelane", dynamic=True), torch.randn(8, 8)
    for rows, own_residual in [(3, True)] * 3 + [(4, True), (3, False)] * 3:
        x = torch.randn(rows, 8)
        arguments = x, weight.normal_(), torch.randn(rows, 8) if own_residual else x.view(rows, 8)
        torch.testing.assert_close(compiled(*arguments), layer(*arguments), rtol=1e-4, atol=1e-4)

    compiled = torch.compile(lambda x: F.linear(x, weight).relu(), backend="corelane")
    compiled(torch.randn(3, 8))
    monkeypatch.delattr("corelane.ops.products._product")
    torch.testing.assert_close(compiled(x), F.linear(x, weight).relu())
