"""Running the `corelane` command in the tests' own process, which spares starting Python and loading LLVM."""

import sys

import pytest

from corelane.cli import main
from corelane.runtime.driver.session import PROCESS


def in_process(*arguments):
    """The command's exit status. What it sets up for its script is undone."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("argv", "path", "meta_path"):
            patch.setattr(sys, name, list(getattr(sys, name)))
        patch.setattr(PROCESS, "defaults", PROCESS.defaults)
        patch.setattr(PROCESS, "observers", [])
        return main(list(map(str, arguments)))
