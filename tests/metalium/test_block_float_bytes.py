"""Our block floats against those that real ttnn makes on the host. No device is opened."""

from importlib.metadata import distributions

import numpy as np
import pytest
from format_rules import awkward

import corelane as cl

if not any(distributions(name="ttnn")):  # an import could find the stand-in
    pytest.skip("needs the real ttnn: see `make ttnn-test`", allow_module_level=True)

import ttnn


def in_faces(plane, tiles):
    """A row for each tile, with its four faces one after the other."""
    return plane.reshape(tiles, 2, 16, tiles, 2, -1).transpose(0, 3, 1, 4, 2, 5).reshape(tiles * tiles, -1)


@pytest.mark.parametrize("name", ["bfloat8_b", "bfloat4_b"])
def test_the_bytes_and_the_values_are_ttnns(name):
    x = awkward(np.random.default_rng(0), (256, 256), span=100)
    theirs, ours = (
        ttnn.Tensor(x.ravel().tolist(), list(x.shape), getattr(ttnn, name), ttnn.TILE_LAYOUT),
        cl.Packed(x, name),
    )
    stored = np.from_dlpack(theirs.host_buffer().get_shard(ttnn.MeshCoordinate(0, 0))).tobytes()
    assert stored == np.hstack([in_faces(ours.scales, 8), in_faces(ours.codes, 8)]).tobytes()
    np.testing.assert_array_equal(np.float32(theirs.to_list()), ours.unpack())
