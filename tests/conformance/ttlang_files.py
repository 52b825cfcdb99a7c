"""TT-Lang's examples and device tests, of any version."""

import importlib
import os
import re
import sys
from dataclasses import replace
from functools import partial
from unittest.mock import MagicMock

import torch
from harness import Case, close, names

HAS_KERNEL = r"@(ttl\.)?(operation|kernel|atom|pykernel_gen)\b"
COMPLAINT = r"\bFAIL|BAD\b|MISMATCH|WARNING: Result|Output unchanged|PASS\w*: False|match: False"
REFUSALS = {
    "copy_lock_error": "CompileError",
    "copy_source_lock_error": "CompileError",
    "eltwise_add_deadlock": "ProtocolError",
    "matmul_1d_mcast": "ProtocolError",  # at its second size, the last node leaves a multicast unreceived
    "eltwise_add_error": "ProtocolError",
}
SHRUNK = {
    "matmul-tutorial": (r"\b8192\b", "1024"),
    "test_mcast_matmul": ("10240, 8192, 13312", "1024, 512, 1024"),
    "test_matmul_with_bias_spmd": ("8192, 8192, 8192", "2048, 512, 1024"),
    "test_minimal_matmul_pipes": ("_DIM = 4096", "_DIM = 1024"),
    "test_large_dram_streaming": (r"\(10240, 10240\)", "(2048, 2048)"),
}


def compared(name, reference, count):
    """A driver for a file that compares no values: its operation, on this many inputs of 8 x 8 tiles."""

    def drive(m):
        inputs, out = torch.randn(count, 256, 256), torch.empty(256, 256)
        tensors = [m.ttnn.from_torch(x) if hasattr(m, "ttnn") else x for x in (*inputs, out)]
        getattr(m, name)(*tensors)
        close(tensors[-1].to_torch() if hasattr(m, "ttnn") else out, reference(*inputs), 1e-6)

    return drive


def attention(m):
    """The file gives its kernel zeros, and checks the result's shape."""
    q, (k, v), out = torch.randn(8, 32, 256), torch.randn(2, 2, 128, 256), m.ttnn.empty((256, 256), torch.float32)
    tiles = (torch.full((32, 32), value) for value in (1 / 16, -1e30, 0.0))  # a scale, a first maximum and sum
    inputs = (*(x.flatten(0, 1) for x in (q, k, v)), *tiles, torch.zeros(32, 256), torch.zeros(32, 128))
    m.flash_attention(*map(m.ttnn.from_torch, inputs), out)
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    close(out.to_torch(), wanted.flatten(0, 1), 1e-5)


DRIVERS = {
    "test_fa_simple": attention,
    "test_accessor_creation": compared("simple_add_with_accessors", torch.add, 2),
    **dict.fromkeys(("test_grid_auto", "test_grid_full"), compared("auto_grid_kernel", lambda a: 2 * a, 1)),
}


def prepare(checkout, path):
    """As TT-Lang's own environment does: its `utils` can be imported, and its tests find a device."""
    sys.path += [str(checkout / folder) for folder in ("python", "examples", "test", "test/python")]
    os.environ["TTLANG_HAS_DEVICE"] = "1"
    if "metal_examples.utils" in path.read_text():  # which February's checkout has moved
        sys.modules["metal_examples.utils"] = importlib.import_module("utils")
    for name in ("matplotlib", "matplotlib.pyplot"):  # for figures that nobody sees here
        sys.modules[name] = MagicMock()


def case_for(checkout, path, group):
    text, name = (checkout / f"{path}.py").read_text(), path.rpartition("/")[2]
    case = Case(path, group=group, before=partial(prepare, checkout.absolute()), refusal=REFUSALS.get(name, ""))
    case = replace(case, edits=tuple(edit for word, edit in SHRUNK.items() if word in path))
    if re.search(r"^(from|import) sim\b", text, re.MULTILINE):
        case = replace(case, group="examples for the old simulator")
    if name in DRIVERS:
        return replace(case, drive=DRIVERS[name])
    if group == "tests" and not re.search(r"^device = ttnn.open_", text, re.MULTILINE):
        return replace(case, flags=("--noconftest", "-p", "conftest"), fixture="device")  # the rest test its compiler
    return replace(case, script=is_script(text), complaint=COMPLAINT)


def is_script(text):
    return not re.search(r"^def test_", text, re.MULTILINE) or bool(
        re.search(r"__main__|\ntest_\w+\(|\n\w+ = ttnn.open_", text)
    )


def cases(checkout):
    places = {"examples": ("examples", "**/*.py"), "tests": ("test/python", "**/test_*.py")}
    return [
        case_for(checkout, path, group)
        for group, place in places.items()
        if (checkout / "python" / "ttl").is_dir()
        for path in names(checkout, *place)
        if re.search(HAS_KERNEL, (checkout / f"{path}.py").read_text(errors="replace"))
    ]
