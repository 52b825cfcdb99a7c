"""TT-Lang's examples and device tests, of any version, or the programs of a project that is written in it."""

import importlib
import os
import re
import sys
from dataclasses import replace
from functools import partial
from unittest.mock import MagicMock

from harness import Case, names

HAS_KERNEL = r"@(ttl\.)?(operation|kernel|atom|pykernel_gen)\b"
COMPLAINT = r"\bFAIL|BAD\b|MISMATCH|WARNING: Result|Output unchanged"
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
}
# Of tt-deepseek-v4's production shapes, the first two, with few tokens.
FEWER_SHAPES = (("in SHAPES:", "in SHAPES[:2]:"), (r"\((\d), (1024|4096), 4\b", r"(\1, 64, 4"))
LEFT_OUT = {
    r"^(from|import) sim\b": "it imports the old simulator",
    r"^from inference import": "it imports the whole model",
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
    if reason := next((why for pattern, why in LEFT_OUT.items() if re.search(pattern, text, re.MULTILINE)), None):
        return replace(case, verdict=("left out", reason))
    if group == "tests":
        return replace(case, flags=("--noconftest", "-p", "conftest"))
    case = replace(case, edits=FEWER_SHAPES) if "SHAPES = [" in text else case
    has_tests = re.search(r"^def test_", text, re.MULTILINE) and not re.search(r"__main__|\ntest_\w+\(", text)
    return replace(case, script=not has_tests, complaint=COMPLAINT)


def cases(checkout):
    is_ttlang = (checkout / "python" / "ttl").is_dir()
    places = {"examples": ("examples", "**/*.py"), "tests": ("test/python", "**/test_*.py")}
    return [
        case_for(checkout, path, group)
        for group, place in (places if is_ttlang else {"programs": (".", "*.py")}).items()
        for path in names(checkout, *place)
        if re.search(HAS_KERNEL, (checkout / f"{path}.py").read_text(errors="replace"))
    ]
