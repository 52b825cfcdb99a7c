import gc
import os
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import gpu
import pytest

from corelane.runtime.driver.session import PROCESS


def pytest_collection_finish():
    """The collector would spend a tenth of the run on torch's objects and the tests themselves."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["CORELANE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["CORELANE_VERIFY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def real_torch():
    """Making "cuda" mean the CPU changes torch for good, so tests of that start a process of their own."""
    with mock.patch("corelane.compat.redirect_cuda"):
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of other people's programs and measurements."""
    if "CORELANE_SHARED" not in os.environ:
        pytest.skip("CORELANE_SHARED does not name the folder of reference programs and data")
    return Path(os.environ["CORELANE_SHARED"])


@pytest.fixture(params=["host", "interpreter", *(["cuda", "cuda-sm_80"] if gpu.PRESENT else [])])
def target(request, monkeypatch):
    """Without a GPU, what the interpreter runs is built for one too. Watching the host would change how it launches."""
    name, _, path = request.param.partition("-")
    monkeypatch.setenv("CORELANE_GPU", path)
    monkeypatch.setattr(PROCESS, "warned", set())  # a warning is given once a process, and each target's test wants it
    with gpu.also_built() if name == "interpreter" else nullcontext():
        yield name


@pytest.fixture(autouse=True)
def own_defaults(monkeypatch):
    """A command that runs in this process must not leave its choices to later tests."""
    monkeypatch.setattr(PROCESS, "defaults", PROCESS.defaults)
    monkeypatch.setattr(PROCESS, "observers", [])
