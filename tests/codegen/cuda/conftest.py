import zlib

import pytest
from gpu import PATHS, PRESENT, on_gpu


@pytest.fixture(params=PATHS if PRESENT else ["either"])
def gpu(request):
    """Kernels go to the GPU by each path. Without one, a test compiles for one path, which its name picks."""
    path = request.param if PRESENT else PATHS[zlib.crc32(request.node.name.encode()) % 3 == 0]
    with on_gpu(path) as builds:
        builds.path = path
        yield builds
