"""How to run each file of TileLang's `examples/` at a small size. The kernels are the checkout's, unchanged.

A driver is given the imported file. It goes through the file's own comparison with its reference, or makes one.
"""

import inspect
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from harness import close


def main(*args, **kwargs):
    return lambda m: m.main(*args, **kwargs)


def command(*flags):
    def drive(m):
        sys.argv += flags
        m.main()

    return drive


def on_import(m):
    """The file has run by now."""


def normal(*shape, dtype=torch.float16):
    return torch.randn(shape, device="cuda").to(dtype)


def integers(*values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def packed_attention(groups):
    def drive(m):
        starts, heads = integers(0, 70, 160), 4
        q, k, v = normal(160, heads, 64), normal(160, heads // groups, 64), normal(160, heads // groups, 64)
        sizes = (2, groups, 160, 160) if groups > 1 else (2, 160, 160)
        found = m.flashattn(*sizes, heads, 64, False, 64, 64, 1, 128)(q, k, v, starts, starts, 90)
        for part in (slice(0, 70), slice(70, 160)):
            operands = (x[part].transpose(0, 1).float() for x in (q, k, v))
            wanted = torch.nn.functional.scaled_dot_product_attention(*operands, enable_gqa=True)
            close(found[part], wanted.transpose(0, 1))

    return drive


def per_token_cast(m):
    x = normal(64, 256, dtype=torch.float32)
    for found, wanted in zip(m.per_token_cast_to_fp8(x, 8), m.ref_program(x), strict=True):
        close(found, wanted)


def split_cast(m):
    """Where the reference rounds twice, a few elements differ by one step of float8."""
    m.torch_assert_close = lambda found, wanted, **_: close(found, wanted)
    m.main(128, 256, 2, 8, [48, 80])


def grouped_decoding(m):
    """The file prints a mismatch instead of failing."""
    m.assert_similar = lambda found, wanted, **_: close(found, wanted)
    m.main(1, 8, 2, 1024, 64)


def indexer_scores(m):
    """The file prints its errors."""
    q, weights, k = (normal(*shape, dtype=torch.bfloat16) for shape in ((64, 16, 128), (64, 16), (64, 128)))
    given = q, weights, k, 32, integers(0, 64)
    close(m.indexer_topk_reducesum_interface(*given)[1], m.ref_index_score(*given)[1])


def grouped_backward(m):
    """The file prints a mismatch instead of failing."""
    a, b, _, sizes, *_ = m.construct_inputs([64, 128], 128, 128, False, 64, "cuda", torch.float16)
    b.requires_grad_()
    found, wanted = m._GroupedGEMM.apply(a, b, sizes, 64, 128, 64, 2, 256), m.ref_program(a, b, sizes)
    slope = torch.randn_like(wanted)
    close(found, wanted)
    close(*(torch.autograd.grad(result, b, slope)[0] for result in (found, wanted)))


def block_sparse_gemm(m):
    """The file prints a mismatch instead of failing."""
    a, b, mask = normal(256, 128), normal(128, 256), normal(2, 2, 4) > 0
    tiles = {"block_M": 128, "block_N": 128, "block_K": 32}
    kernel = m.blocksparse_matmul.compile(
        M=256, N=256, K=128, **tiles, num_stages=2, thread_num=128, enable_rasteration=True
    )
    close(kernel(a, b, mask), m.ref_program(a, b, mask, **tiles))


def tuned_gemm(name):
    def drive(m):
        a, b = normal(256, 128), normal(256, 128)
        close(getattr(m, name)(256, 256, 128, 128, 128, 32, 2, 128)(a, b), a.float() @ b.float().T)

    return drive


def mamba(name, **tiles):
    def drive(m):
        sizes = {"batch": 1, "seqlen": 128, "chunk_size": 64, "ngroups": 1, "nheads": 2, "headdim": 64, "dstate": 128}
        kernel = getattr(m, name).compile(
            **sizes, **tiles, block_M=64, block_N=64, block_K=64, num_stages=2, threads=128
        )
        inputs = kernel.get_profiler()._get_inputs()
        wide = [x.float() for x in inputs]
        close(kernel(*inputs), m.ref_program(*wide))

    return drive


def latent_decoding(m):
    """The file's own tolerance is below float16's precision at this size."""
    inputs = normal(1, 64, 512), normal(1, 64, 64), normal(1, 128, 1, 512), normal(1, 128, 1, 64)
    close(m.flashattn(1, 64, 1, 128, 512, 64, 64, 64, 1, 576**-0.5)(*inputs), m.ref_program(*inputs))


def activation_quantisation(m):
    """The file wants its reference's bits, which round twice."""
    x = normal(64, 256, dtype=torch.bfloat16)
    for found, wanted in zip(
        m.fp8_act_quant(x, round_scale=True), m.fp8_act_quant_ref(x, round_scale=True), strict=True
    ):
        close(found, wanted)
    m.test_fp4_act_quant(64, 256)


def lightning_indexer(m):
    ranges = integers(*range(16)), integers(*range(100, 260, 10))  # the file makes them only for long sequences
    m.generate_random_cu_seqlens = lambda **_: ranges
    m.validate_tensor_match = lambda wanted, found, **_: close(
        found.nan_to_num(neginf=0), wanted.nan_to_num(neginf=0), 0.05
    )
    torch.profiler.profile = MagicMock()
    m.test_fp8_lighting_indexer(16, 256)


def attention_scores(m):
    """The file prints its error."""
    q, kv = normal(64, 16, 576, dtype=torch.bfloat16), normal(64, 576, dtype=torch.bfloat16)
    places, starts = integers(*range(32)).repeat(64, 1), integers(0, 64)
    sums, wanted = m.ref_mla_topk_softmax(q, kv, places, starts)
    close(m.sparse_mla_topk_reducesum_interface(q, kv[:, None], places[:, None], sums, starts, 512)[:, 0], wanted)


def sinkhorn_backward(m):
    logits = (4 * torch.rand(32, 16, 16, device="cuda")).requires_grad_()
    result, slope = m.sinkhorn_forward(logits, 100)[0], normal(32, 16, 16, dtype=torch.float32)
    kernel = m.sinkhorn_bwd_implicit_cg.compile(n_stream=16, tilesize=8, threads=128)
    close(kernel(result.detach(), slope), torch.autograd.grad(result, logits, slope)[0])


def quantised_inference(m):
    (a, a_scales), b = m.act_quant(normal(64, 256, dtype=torch.bfloat16)), normal(128, 256, dtype=torch.float8_e4m3fn)
    torch.set_default_dtype(torch.bfloat16)
    found = m.fp8_gemm(a, a_scales, b, torch.ones(1, 2, dtype=torch.float32, device="cuda"))
    close(found, a.float() * a_scales.repeat_interleave(128, 1) @ b.float().T)


def sparse_decoding(m):
    q, (k, v) = normal(2, 8, 64), (normal(2, 128, 2, 64) for _ in range(2))
    lengths, mask = integers(100, 128), integers(1, 0, 1, 1).bool().repeat(2, 2, 1)
    chosen = torch.where(mask, torch.arange(4, device="cuda"), -1).sort(descending=True)[0].int()
    table = mask if "block_mask" in inspect.signature(m.ref_program_torch).parameters else chosen
    found = m.SparseFlashAttn(2, 8, 2, 64, 64, 32)(q, k, v, table, lengths)
    close(found, m.ref_program_torch(q, k, v, table, lengths, 128, 4, 32))


def paged_sparse_decoding(m):
    q, (k, v) = normal(2, 8, 64), (normal(8, 64, 2, 64) for _ in range(2))
    chosen, pages = integers(5, 2, 0, -1).repeat(2, 2, 1), integers(3, 1, 6, 0, 7, 2, 5, 4).view(2, 4)
    tables = chosen, integers(170, 256), pages
    found = m.SparseFlashAttn(2, 8, 2, 64, 64, 64, 32, 8)(q, k, v, *tables)
    close(found, m.ref_program_torch_paged(q, k, v, *tables, 64, 32))


def decoding_with_logits(m):
    sizes = {"batch_size": 2, "q_heads": 8, "kv_heads": 2, "k_seqlen": 256, "head_size": 64, "block_size": 128}
    m.test_varlen_decode_main(
        SimpleNamespace(**sizes, dtype=m.T.float16, test_sink=True, test_varlen=True, num_split=1)
    )


def latent_split(m):
    inputs = normal(1, 64, 512), normal(1, 64, 64), normal(1, 128, 1, 512), normal(1, 128, 1, 64)
    inputs += (normal(1, 64, 2), normal(1, 64, 2, 512))
    close(m.flashmla_decode(1, 64, 1, 128, 512, 64, 32, 64, 2, 128)(*inputs), m.ref_program(*inputs))


def latent_fp8(m):
    q, q_pe, k_pe = normal(1, 64, 512), normal(1, 64, 64), normal(1, 128, 1, 64)
    kv = normal(1, 128, 1, 512, dtype=torch.float8_e4m3fn)
    close(m.flashattn(1, 64, 1, 128, 512, 64, 64, 64)(q, q_pe, kv, k_pe), m.ref_program(q, q_pe, kv.half(), k_pe))


def retention(m):
    """The file only times its kernel. Head h forgets a share of 2 ** (-5 - h) at each step."""
    q, k, v = (normal(1, 128, 2, 64) for _ in range(3))
    ago = torch.arange(128, device="cuda")[:, None] - torch.arange(128, device="cuda")
    decay = (1 - 2 ** (-5.0 - torch.arange(2, device="cuda")))[:, None, None] ** ago * (ago >= 0)
    scores = torch.einsum("bshd,bthd->bhst", q.float(), k.float()) / 8 * decay
    close(
        m.chunk_retention_fwd_kernel(1, 128, 2, 64, 64)(q, k, v)[0], torch.einsum("bhst,bthd->bshd", scores, v.float())
    )


def analysed_gemm(m):
    """The file only asks TileLang to count its kernel's work."""
    a, b = normal(1024, 1024), normal(1024, 1024)
    close(m.kernel(a, b, 128, 128, 32, 3, 128, True), a @ b.T)


def analysed_convolution(m):
    x, w = normal(1, 8, 8, 32), normal(3, 3, 32, 64)
    wanted = torch.conv2d(x.permute(0, 3, 1, 2), w.permute(3, 2, 0, 1), padding=1)
    close(m.kernel(x, w, 1, 1, 1, 64, 64, 32, 3, 256), wanted.permute(0, 2, 3, 1))


def packed_gemv(m):
    """The file's own tolerance is 1000."""
    a, codes = normal(1, 512), torch.randint(-128, 128, (64, 256), dtype=torch.int8, device="cuda")
    found = torch.empty(1, 64, dtype=torch.float16, device="cuda")
    m.dequantize_gemv(1, 64, 512, "float16", "float16", "float32")(a, codes, found)
    close(found, a.float() @ torch.stack([codes << 4 >> 4, codes >> 4], -1).flatten(1).float().T)


def selected(m):
    """The file prints how many it got right."""
    x = normal(2, 6000, dtype=torch.float32)
    found = m.tl_topk(x, integers(0, 0), integers(6000, 6000), 128)
    assert torch.equal(found.long().sort().values, x.topk(128).indices.sort().values)


def attention_gradients(m):
    m.benchmark_function = lambda *args, **kwargs: 1.0
    m.main(1, 2, 128, 64)


def gemv(m):
    sys.argv += ["--n=256", "--k=512"]
    m.main(do_bench=False)


PORTABLE_PATH = "without its fast path, which calls CUDA source"
NOTES = {
    "gdn/example_chunk_o_bwd": "it never loads a chunk's last gate",
    "dsa_sparse_finetune/sparse_mla_bwd": "it adds into T.empty",
    "attention_sink/example_gqa_sink_bwd_varlen": "it reads padding that nothing has written",
    **{f"dequantize_gemm/example_dequant_gemm_bf16_{name}": PORTABLE_PATH for name in ("fp4_hopper", "mxfp4_hopper")},
    "dequantize_gemm/example_dequant_gemm_bf16_mxfp4_cdna4": PORTABLE_PATH,
    "dequantize_gemm/example_dequant_gemv_fp16xint4": PORTABLE_PATH,
    "dequantize_gemm/example_dequant_gemm_fine_grained": "without its second kernel, which needs BitBLAS and MMA",
    **{f"analyze/example_{name}_analyze": "without TileLang's analyser" for name in ("conv", "gemm")},
    **{
        f"attention_sink/example_{name}_sink_bwd_bhsd": "with fewer heads it overruns a buffer"
        for name in ("gqa", "mha")
    },
}
DRIVERS = {
    "analyze/example_conv_analyze": analysed_convolution,
    "analyze/example_gemm_analyze": analysed_gemm,
    "deepseek_mla/amd/benchmark_mla_decode_amd_tilelang": latent_split,
    "deepseek_mla/experimental/example_mla_decode_kv_fp8": latent_fp8,
    "deepseek_v32/topk_selector": selected,
    "dequantize_gemm/example_dequant_gemm_bf16_fp4_hopper": main(fast_dequant=False),
    "dequantize_gemm/example_dequant_gemm_bf16_mxfp4_cdna4": main(fast_dequant=False, with_bias=True),
    "dequantize_gemm/example_dequant_gemm_bf16_mxfp4_hopper": main(fast_dequant=False, with_bias=True),
    "dequantize_gemm/example_dequant_gemm_fine_grained": lambda m: m.test_run_dequantize_gemm(),
    "dequantize_gemm/example_dequant_gemv_fp16xint4": packed_gemv,
    "gemv/example_gemv": gemv,
    "linear_attention/example_retention_fwd": retention,
    "amd/example_amd_flash_attn_bwd": attention_gradients,
    "amd/example_amd_flash_attn_fwd": main(1, 2, 128, 64),
    "attention_sink/example_gqa_sink_bwd_bhsd": main(1, 64, 128, 64, 8),
    "attention_sink/example_gqa_sink_bwd_varlen": main(2, 2, 128, 128, 64, 2),
    "attention_sink/example_gqa_sink_fwd_varlen": main(2, 2, 128, 128, 64, 2),
    "attention_sink/example_mha_sink_bwd_bhsd": main(1, 64, 128, 64),
    "block_causal_attention/block_causal_attention": lambda m: m._run_fixed_case(1, 128, 2, 64, 16),
    "block_causal_attention/block_causal_attention_varlen": lambda m: m._run_varlen_case([128, 256], 1, 64, 16),
    "blocksparse_attention/example_tilelang_sparse_gqa_decode_paged": paged_sparse_decoding,
    "blocksparse_attention/example_tilelang_sparse_gqa_decode_varlen_indice": sparse_decoding,
    "blocksparse_attention/example_tilelang_sparse_gqa_decode_varlen_mask": sparse_decoding,
    "blocksparse_gemm/example_blocksparse_gemm": block_sparse_gemm,
    "cast/example_group_per_split_token_cast_to_fp8": split_cast,
    "cast/example_per_token_cast_to_fp8": per_token_cast,
    "convolution/example_convolution_autotune": main(1, 32, 8, 8, 128),
    "deepseek_deepgemm/example_deepgemm_fp8_2xAcc": lambda m: m.assert_tl_gemm_correctness(
        128, 128, 256, 128, m.T.float8_e4m3fn, m.T.bfloat16, m.T.float32
    ),
    "deepseek_mhc/example_mhc_bwd": sinkhorn_backward,
    "deepseek_mhc/example_mhc_pre": lambda m: m.test(32, 1280, 4),
    "deepseek_mla/example_mla_decode": latent_decoding,
    "deepseek_mla/example_mla_decode_persistent": command("--batch=1", "--heads=64", "--kv_ctx=128"),
    "deepseek_nsa/example_tilelang_nsa_decode": main(),
    "deepseek_v32/fp8_lighting_indexer": lightning_indexer,
    "deepseek_v32/inference/kernel": quantised_inference,
    "deepseek_v32/sparse_mla_bwd": lambda m: m.test_sparse_mla_bwd(S=4, SKV=128, topk=64),
    "deepseek_v32/sparse_mla_fwd": lambda m: m.test_sparse_mla_fwd(S=4, SKV=128, H=64, topk=64),
    "deepseek_v4/act_quant": activation_quantisation,
    "deepseek_v4/sparse_attn_fwd_sm90": lambda m: m.test_correctness(1, 8, 4, 128, 64, 64),
    "dequantize_gemm/example_dequant_gemm_fp4_hopper": main(128, 128, 256),
    "dequantize_gemm/example_dequant_gemm_w4a8": main(64, 64, 128),
    "dsa_hisa/block_sparse_mqa_fp8": lambda m: m.test_fp8_block_sparse_mqa(M=256, H=32, D=64, topk=2),
    "dsa_hisa/clean_and_maintain_logits": lambda m: m.test_clean_and_maintain_logits(16, 4096),
    "dsa_hisa/fp8_block_mean_pooling": lambda m: m.test_fp8_block_mean_pooling(512),
    "dsa_hisa/pool_mqa_fp8": lambda m: m.test_pool_mqa_fp8(M=256, H=32, D=64, k_block_size=4, block_N=64),
    "dsa_sparse_finetune/indexer_topk_reducesum": indexer_scores,
    "dsa_sparse_finetune/sparse_mla_topk_reducesum": attention_scores,
    "dsa_sparse_finetune/sparse_mla_bwd": lambda m: m.test_sparse_mla_bwd(S=64, topk=64),
    "dsa_sparse_finetune/sparse_mla_fwd": lambda m: m.test_sparse_mla_fwd(S=66, H=16, topk=32, block_I=32),
    "flash_attention/example_gqa_bwd": main(1, 2, 128, 64, 64, 2),
    "flash_attention/example_gqa_bwd_tma_reduce": main(1, 2, 128, 64, 64, 2),
    "flash_attention/example_gqa_bwd_tma_reduce_varlen": main(2, 2, 128, 64, 64, 2),
    "flash_attention/example_gqa_fwd_varlen": packed_attention(2),
    "flash_attention/example_mha_bwd_bhsd": main(1, 2, 128, 64),
    "flash_attention/example_mha_bwd_bshd": main(1, 2, 128, 64),
    "flash_attention/example_mha_fwd_bshd": main(1, 2, 256, 64, True),
    "flash_attention/example_mha_fwd_varlen": packed_attention(1),
    "flash_decoding/example_gqa_decode": grouped_decoding,
    "flash_decoding/example_gqa_decode_varlen_logits": decoding_with_logits,
    "flash_decoding/example_mha_inference": main(1, 1, 128, 512, 64),
    "fusedmoe/example_fusedmoe_tilelang": main(128, 128, 2, 1, 1, 1, 128),
    "gemm/example_gemm_advanced_autotune": main(256, 256, 128),
    "gemm/example_gemm_autotune": main(256, 256, 128),
    "gemm/example_gemm_autotune_early_stop": tuned_gemm("matmul_early_stop"),
    "gemm/example_gemm_autotune_pass_configs": tuned_gemm("matmul_decorator"),
    "gemm_fp8/example_tilelang_gemm_amd": lambda m: m.test_gemm_fp8(128, 128, 128),
    "gemm_fp8/example_tilelang_gemm_fp8": lambda m: m.test_gemm_fp8(128, 256, 128, m.T.float8_e4m3fn),
    "gemm_fp8/example_tilelang_gemm_fp8_2xAcc": lambda m: m.test_gemm_fp8(128, 128, 256, m.T.float8_e5m2),
    "gemm_int4/example_tilelang_gemm_int4": main(),
    "gemm_splitk/example_tilelang_gemm_splitk_vectorize_atomicadd": main(),
    "gemm_tcgen05/gemm_mma": on_import,
    "grouped_gemm/example_grouped_gemm_bwd": grouped_backward,
    "grouped_gemm/example_grouped_gemm_fwd_ptr": lambda m: m.test_grouped_gemm_ptr(),
    "linear_attention/example_mamba_chunk_scan": mamba("chunk_scan_fwd", block_Dstate=128),
    "linear_attention/example_mamba_chunk_state": mamba("chunk_state_fwd"),
    "seer_attention/block_sparse_attn_tilelang": lambda m: m.test_topk_sparse_attention_qlen_lt_klen(),
    "visual_layout_inference/visual_layout_inference": main(),
}
