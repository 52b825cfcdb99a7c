"""The examples of Sunmmio's TileLang. Those that only print a lowered program are also run here, against torch."""

import torch
from harness import Case, close, names
from torch.nn.functional import rms_norm, scaled_dot_product_attention


def launched(m, program, *inputs):
    return m.tilelang.compile(program, out_idx=-1, target="sunmmio")(*inputs)


def normalised(m):
    m.main(1024, 1024)
    x = torch.randn(256, 1024).bfloat16()
    close(launched(m, m.rmsnorm_kernel(256, 1024, 32, 128), x), rms_norm(x.float(), (1024,)))


def grouped_decoding(m):
    m.main(4, 16, 4, 256, 64)
    q, (k, v), mask = torch.randn(4, 16, 64).half(), torch.randn(2, 4, 256, 4, 64).half(), torch.rand(4, 256) < 0.8
    operands = (x.transpose(1, 2).float() for x in (q[:, None], k, v))
    wanted = scaled_dot_product_attention(*operands, mask[:, None, None], enable_gqa=True)
    close(launched(m, m.gqa_flashattn(4, 16, 4, 256, 64), q, k, v, mask.to(torch.uint16)), wanted[:, :, 0])


def latent_decoding(m):
    m.main(4, 64, 1, 512, 64, 32)
    q, kv = torch.randn(4, 64, 96).half(), torch.randn(4, 512, 1, 96).half()
    parts = (part.contiguous() for x in (q, kv) for part in x.split([64, 32], -1))
    wanted = scaled_dot_product_attention(q.float(), kv[:, :, 0].float(), kv[:, :, 0, :64].float())
    close(launched(m, m.mla_decode(4, 64, 1, 512, 64, 32), *parts), wanted)


DRIVERS = {
    "rmsnorm": normalised,
    "rmsnorm_pipelined": normalised,
    "example_gqa_decode": grouped_decoding,
    "mla_decode": latent_decoding,
}
NOTES = dict.fromkeys(("reduction", "1d_reduction"), "it gathers along another axis than the one that it sums")


def cases(checkout):
    stems = {path: path.rpartition("/")[2] for path in names(checkout, "examples/sunmmio")}
    return [
        Case(path, DRIVERS.get(name), script=name not in DRIVERS, note=NOTES.get(name, ""))
        for path, name in stems.items()
    ]
