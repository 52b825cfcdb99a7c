"""`tilelang.carver.arch.driver`."""

from corelane.compat import gaps
from corelane.compat.devices import PROPERTIES
from corelane.dataflow.frontend.tile import meshes


def get_num_sms(device_id: int = 0) -> int:
    """How many blocks a persistent kernel should launch."""
    import torch

    properties = torch.cuda.get_device_properties(device_id) if torch.cuda.is_available() else PROPERTIES
    return int(properties.multi_processor_count)


def get_sunmmio_device_mesh_config(device_id: int = 0) -> tuple[int, int]:
    return meshes.grid()


__getattr__ = gaps.absent(__name__)
