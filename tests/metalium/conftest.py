"""Which simulator ttnn runs on. It reads these variables when it opens a device."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
from wormhole_harness import TARGET

DESCRIPTORS = {"wormhole": "wormhole_b0_80_arch.yaml", "blackhole": "blackhole_140_arch.yaml"}


def folder_of(package):
    return Path(importlib.util.find_spec(package).submodule_search_locations[0])


@pytest.fixture(scope="module")
def simulator(tmp_path_factory):
    """libttsim if TT_METAL_SIMULATOR names it, and else wolfpine. No test opens a card."""
    folder = tmp_path_factory.mktemp("ttnn")
    settings = {"TT_METAL_SLOW_DISPATCH_MODE": "1", "TT_METAL_LOGS_PATH": str(folder), "TT_LOGGER_LEVEL": "error"}
    settings["TT_METAL_CACHE"] = os.environ.get("TT_METAL_CACHE", str(folder))
    if library := os.environ.get("TT_METAL_SIMULATOR"):  # ttnn wants the chip's description beside it
        shutil.copy(
            folder_of("ttnn") / "tt_metal/soc_descriptors" / DESCRIPTORS[TARGET], folder / "soc_descriptor.yaml"
        )
        settings["TT_METAL_SIMULATOR"] = str(shutil.copy(library, folder))
    else:
        model = folder_of("framework") / "sim" / TARGET
        settings["TT_METAL_SIMULATOR"] = str(model)
        settings["TT_METAL_MOCK_CLUSTER_DESC_PATH"] = str(model / "cluster_descriptor.yaml")
        settings |= {"WOLFPINE_PYTHON": sys.executable, "TT_SIMULATOR_LOCALHOST": "1", "TT_SIM_FIRMWARE_IDLE": "0"}
    with mock.patch.dict(os.environ, settings):
        yield
