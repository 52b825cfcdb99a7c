"""TileLang's files: 42 that were chosen to cover the language, and every example with a kernel in it."""

import ast
import importlib.abc
import importlib.machinery
import os
import sys
from dataclasses import replace
from unittest.mock import MagicMock

import linear_attention_examples
import tilelang_examples
import tilelang_tests
import torch
from harness import Case, names, noted

from corelane.compat import tilelang
from corelane.compat.tilelang import autotuner, language
from corelane.tile import profiler, testing
from corelane.tuning import stopwatch

COMPLAINT = r"(?i:\bfail|mismatch detected|not close|incorrect)|❌|✗"


class GpuPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Lets a file import what only its timing or its progress bar needs, if that is not installed."""

    NAMES = ("fla", "flash_attn", "mamba_ssm", "triton", "tqdm")

    def find_spec(self, name, path, target=None):
        absent = name.partition(".")[0] in self.NAMES and isinstance(path, list | None) and not path
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if absent else None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec, __version__="1.0", __file__=spec.name)

    def exec_module(self, module):
        pass


def make_strict():
    """No element may miss a tolerance, nothing is timed twice, and a tuner tries only its first candidate."""
    close, allclose, candidates = testing.torch_assert_close, torch.allclose, autotuner._Tuned._candidates

    @noted
    def every_element(a, b, rtol=1e-2, atol=1e-3, max_mismatched_ratio=None, **rest):
        test = os.environ.get("PYTEST_CURRENT_TEST", "")
        if "f16f16f16" in test:  # the sums are rounded to float16 at every step
            atol = 0.1
        elif "f32f32f32" in test and a.device.type == "cuda":  # tfloat32, which only a GPU rounds
            atol = 0.02
        close(a, b, rtol, atol, 0, equal_nan=False)

    @noted
    def insisting(*args, **kwargs):  # on what many files only print
        assert allclose(*args, **kwargs), "torch.allclose is false"
        return True

    torch.allclose = insisting
    for module in (testing, profiler, tilelang.testing, tilelang.utils, tilelang.utils.tensor):
        module.torch_assert_close = every_element
    for module in (profiler, stopwatch, tilelang.profiler):
        module.do_bench = lambda function, *args, **kwargs: (function(), 1.0)[1]
    autotuner._Tuned._candidates = lambda *args: candidates(*args)[:1]
    torch.compile = lambda function=None, **options: function or torch.compile  # it would take a stand-in for triton
    sys.meta_path.append(GpuPackages())


def blocked(path):
    """Why a file without a driver cannot run: the first of the names in it that are refused."""
    for node in ast.walk(ast.parse(path.read_text())):
        try:
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "T":
                getattr(language, node.attr)
            elif isinstance(node, ast.ImportFrom) and node.module.startswith(("tilelang", "tvm")):
                module = f"corelane.compat.{'tilelang.' * node.module.startswith('tvm')}{node.module}"
                exec(f"from {module} import {', '.join(alias.name for alias in node.names)}", {})
        except AttributeError as error:
            return "refused", error.message
        except ImportError:
            return "refused", f"`{ast.unparse(node)}` is part of TileLang's own compiler"
    return "left out", "it has no driver"


def cases(checkout):
    if not (examples := names(checkout, "examples", having="T.Kernel")):
        return []
    make_strict()
    chosen = {case.path: case for case in tilelang_tests.CASES if (checkout / f"{case.path}.py").is_file()}
    found = [replace(case, group="tests") for path, case in chosen.items() if path not in examples]
    drivers = tilelang_examples.DRIVERS | linear_attention_examples.DRIVERS
    for path in examples:
        driver = drivers.get(name := path.removeprefix("examples/"))
        case = chosen.get(path) or Case(path, driver, note=tilelang_examples.NOTES.get(name, ""))
        if name in linear_attention_examples.DRIVERS:
            case = linear_attention_examples.with_triton(case)
        case = replace(case, complaint=COMPLAINT)
        found.append(case if case.drive else replace(case, verdict=blocked(checkout / f"{path}.py")))
    return found
