"""42 of TileLang's own tests and examples, which cover the language. Files that check nothing get a check here."""

import torch
from harness import Case

LANGUAGE = "testing/python/language/test_tilelang_language_"
ISSUE = "testing/python/issue/test_tilelang_issue_"
KERNEL = "testing/python/kernel/test_tilelang_kernel_"


def fill_regions(m):
    x = torch.ones(256, dtype=torch.int64)
    m._fill_with_dynamic_region_kernel()(x)
    assert x.tolist() == [1] * 256
    m._fill_with_static_region_kernel()(x)
    assert x.tolist() == [0] * 128 + [1] * 128


def dynamic_extent(m):
    """The file only traces its kernel, which has no output. Catch the kernel, and see that it runs."""
    import tilelang

    traced, trace = [], m.T.prim_func
    m.T.prim_func = lambda function: traced.append(trace(function))
    m.test_issue_1237_dynamic_copy_extent_builds()
    x = torch.arange(100, dtype=torch.int32)
    tilelang.compile(traced[0])(x)
    assert x.tolist() == list(range(100))


def rms_norms(m):
    m.test_rms_norm(256, 1024, 1)
    x = torch.randn(100, 1024)
    torch.testing.assert_close(m.rms_norm_splitk(x, 4, 256), m.ref_program(x))


def layer_norm(m):
    x, gain, bias = (torch.randn(shape).bfloat16().requires_grad_() for shape in ((128, 1024), 1024, 1024))
    exact = [value.detach().float().requires_grad_() for value in (x, gain, bias)]
    found, wanted, slope = m.layer_norm(x, gain, bias), m.ref_program(*exact, 1e-5), torch.randn(128, 1024).bfloat16()
    found.backward(slope)
    wanted.backward(slope.float())
    for ours, theirs in zip((found, x.grad, gain.grad, bias.grad), (wanted, *(e.grad for e in exact)), strict=True):
        torch.testing.assert_close(ours.float(), theirs, rtol=1e-2, atol=1e-2)


def persistent_gemms(m):
    m.main(640, 768, 256)
    a, b = torch.randn(512, 128).half(), torch.randn(128, 1024).half()
    found = m.matmul_persistent(a, b, 64, 64, 32, 128, 2, use_persistent_primitive=False)
    torch.testing.assert_close(found, a @ b, rtol=1e-2, atol=1e-2)


def grouped_gemms(m):
    """The file prints a mismatch instead of failing."""
    for sizes, transposed in (([63, 77, 111, 280], False), ([64, 128], True)):
        a, b, *tables = m.construct_inputs(sizes, 256, 256, transposed, 64, "cuda", torch.float16)
        found = m.grouped_gemm(a, b, *tables, tuple(sizes), 64, 64, 64, transposed)
        torch.testing.assert_close(found, m.torch_gmm(a, b, sizes, tables[1], transposed), rtol=1e-2, atol=1e-2)


def paged_decoding(m):
    batch, heads, padded, page, width, values = 2, 64, 512, 64, 576, 512
    lengths = torch.tensor([300, 433], dtype=torch.int32)
    table = torch.arange(batch * padded // page, dtype=torch.int32).view(batch, -1)
    q, cache = torch.randn(batch, 1, heads, width).half(), torch.randn(table.numel(), page, 1, width).half()
    arguments = (q, table, cache, padded, page, batch, 1, lengths, heads, 1, width, values, True, torch.float16)
    m.run_tilelang_mla(*arguments)
    # The file never runs its split kernel, which has two launches and no mask for a partial page.
    lengths.copy_(torch.tensor([256, 448]))
    kernel = m.mla_decode_tilelang(batch, heads, 1, padded, values, width - values, 64, 64, 2, page)
    parts = [part.contiguous() for x in (q[:, 0], cache.flatten(0, 1)) for part in (x[..., :values], x[..., values:])]
    found = kernel(
        *parts, table, lengths, torch.empty(batch, heads, 2).half(), torch.empty(batch, heads, 2, 512).half()
    )
    torch.testing.assert_close(found, m.run_torch_mla(*arguments)[:, 0], rtol=1e-2, atol=1e-2)


def on_import(m):
    """The file has run, and checked, by now."""


CASES = [
    Case(ISSUE + "814"),
    Case(LANGUAGE + "chain_equal"),
    Case(LANGUAGE + "ternary"),
    Case(LANGUAGE + "if_range"),
    Case(LANGUAGE + "composable_index"),
    Case(ISSUE + "2624"),
    Case(ISSUE + "1115"),
    Case(ISSUE + "1008", fill_regions),
    Case(ISSUE + "1237", dynamic_extent, note="its kernel has no output to check"),
    Case(LANGUAGE + "annot"),
    Case(LANGUAGE + "alloc_var_cmp"),
    Case(ISSUE + "1744"),
    Case(ISSUE + "1846"),
    Case("examples/elementwise/example_elementwise_add", lambda m: m.main()),
    Case(LANGUAGE + "annotate_safe_value"),
    Case(LANGUAGE + "transpose"),
    Case("examples/norm/rms_norm", rms_norms),
    Case("examples/online_softmax/online_softmax", on_import, edits=(("M = 8192", "M = 64"),)),
    Case("examples/topk/example_topk", lambda m: m.main([])),
    Case(LANGUAGE + "scan", select="not annotations_preserved", note="without one test that reads TVM's IR text"),
    Case("examples/norm/layernorm", layer_norm),
    Case("examples/deepseek_mhc/example_mhc_post", lambda m: m.test(n=70, h=2560)),
    Case("examples/gemm/example_gemm", lambda m: m.main()),
    Case("examples/quickstart", on_import),
    Case(ISSUE + "96", select="small", note="without the 4096^3 size"),
    Case(ISSUE + "1697"),
    Case(KERNEL + "gemm", note="atol is 0.1 where the accumulator is float16"),
    Case(KERNEL + "gemm_with_stride"),
    Case(LANGUAGE + "pipeline"),
    Case("examples/dynamic_shape/example_dynamic", lambda m: (m.main(300, 200, 500), m.main(129, 640, 64))),
    Case("examples/gemm_splitk/example_tilelang_gemm_splitk", lambda m: m.main()),
    Case("examples/gemm/example_gemm_persistent", persistent_gemms),
    Case(LANGUAGE + "any_of"),
    Case("examples/gemm_streamk/example_tilelang_gemm_streamk", lambda m: m.main()),
    Case("examples/grouped_gemm/example_grouped_gemm_fwd", grouped_gemms),
    Case("examples/convolution/example_convolution", lambda m: m.main(["--n=2", "--c=32", "--h=20", "--w=24"])),
    Case("examples/flash_attention/example_mha_fwd_bhsd", lambda m: (m.main(), m.main(2, 3, 200, 328, 64, True))),
    Case(
        "examples/flash_attention/example_gqa_fwd_bshd",
        lambda m: (m.main(1, 8, 256, 64, False, 4), m.main(2, 4, 320, 64, True, 2)),
    ),
    Case("examples/blocksparse_attention/example_tilelang_block_sparse_attn", lambda m: m.main()),
    Case(
        "examples/attention_sink/example_mha_sink_fwd_bhsd",
        lambda m: (m.main(), m.main(1, 2, 512, 512, 64, window_size=128)),
    ),
    Case("examples/deepseek_nsa/example_tilelang_nsa_fwd", lambda m: m.main()),
    Case("examples/deepseek_mla/example_mla_decode_paged", paged_decoding),
]
