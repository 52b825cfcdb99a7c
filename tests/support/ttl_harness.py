"""Running TT-Lang scripts on a chosen target, and finding the tutorials that ship with Tenstorrent's simulator."""

import importlib.metadata
import re
import runpy
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from corelane import compat
from corelane.runtime.driver.session import PROCESS, Settings

TUTORIALS = Path(importlib.metadata.distribution("tt-lang-sim").locate_file("ttl/tutorials"))


@contextmanager
def adapted(target):
    """As under `corelane run --target`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "meta_path", list(sys.meta_path))
        patch.setattr(PROCESS, "defaults", Settings(target))
        compat.install()
        yield


def run_edited(source, folder, edits, target):
    """Run a copy of a script in which each pattern is replaced, and give its globals."""
    text = Path(source).read_text()
    for pattern, replacement in edits.items():
        text, count = re.subn(pattern, replacement, text)
        assert count, pattern
    copy = folder / Path(source).name
    copy.write_text(text)
    with adapted(target):
        return runpy.run_path(str(copy), run_name="__main__")
