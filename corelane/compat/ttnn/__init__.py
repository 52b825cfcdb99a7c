"""The `ttnn` host calls that TT-Lang programs use. docs/ttlang.md lists them."""

from types import SimpleNamespace

from torch import bfloat16, float16, float32, int32, uint8, uint16, uint32

from corelane.compat import gaps
from corelane.compat.ttnn.devices import (
    DRAM_MEMORY_CONFIG,
    L1_MEMORY_CONFIG,
    TILE_SIZE,
    BufferType,
    CoreCoord,
    CoreGrid,
    CoreRange,
    CoreRangeSet,
    Device,
    FabricConfig,
    FabricReliabilityMode,
    GetNumAvailableDevices,
    Layout,
    MathFidelity,
    MemoryConfig,
    MeshDevice,
    MeshShape,
    ShardOrientation,
    ShardSpec,
    ShardStrategy,
    SystemMeshDescriptor,
    TensorMemoryLayout,
    close_device,
    create_sharded_memory_config,
    get_max_worker_l1_unreserved_size,
    num_cores_to_corerangeset,
    open_device,
    open_mesh_device,
    set_fabric_config,
    set_num_devices,
    split_work_to_cores,
    synchronize_device,
)
from corelane.compat.ttnn.layers import (
    addcmul,
    ceil,
    clamp,
    cos,
    embedding,
    eq,
    floor,
    gather,
    ge,
    gt,
    layer_norm,
    le,
    linear,
    lt,
    ne,
    pow,
    rms_norm,
    sin,
    softplus,
    sort,
    square,
    topk,
    where,
)
from corelane.compat.ttnn.layers import scaled_dot_product_attention as _attention
from corelane.compat.ttnn.operations import (
    UnaryOpType,
    abs,
    add,
    all_gather,
    all_reduce,
    copy,
    divide,
    empty,
    exp,
    gelu,
    get_memory_config,
    is_sharded,
    log,
    matmul,
    maximum,
    minimum,
    multiply,
    neg,
    ones,
    rand,
    reciprocal,
    relu,
    repeat,
    reshape,
    rsqrt,
    sigmoid,
    silu,
    softmax,
    sqrt,
    squeeze,
    subtract,
    tanh,
    to_memory_config,
    zeros,
)
from corelane.compat.ttnn.reshaping import (
    argmax,
    as_tensor,
    clone,
    concat,
    deallocate,
    from_device,
    full,
    max,
    mean,
    min,
    ones_like,
    pad,
    permute,
    repeat_interleave,
    slice,
    sum,
    to_device,
    to_layout,
    transpose,
    typecast,
    unsqueeze,
    upsample,
    zeros_like,
)
from corelane.compat.ttnn.tensors import (
    ReplicateTensorToMesh,
    ShardTensor2dMesh,
    ShardTensorToMesh,
    Tensor,
    from_torch,
    get_device_tensors,
    to_torch,
)
from corelane.dataflow.ir.dtypes import bfloat4_b, bfloat8_b

TILE_LAYOUT, ROW_MAJOR_LAYOUT = Layout.TILE, Layout.ROW_MAJOR
close_mesh_device, get_num_devices, Shape, sub, mul, div = (
    close_device,
    GetNumAvailableDevices,
    tuple,
    subtract,
    multiply,
    divide,
)
DataType = gaps.module(
    f"{__name__}.DataType",
    **{"BFLOAT16": bfloat16, "FLOAT32": float32, "BFLOAT8_B": bfloat8_b, "BFLOAT4_B": bfloat4_b},
    **{"INT32": int32, "UINT8": uint8, "UINT16": uint16, "UINT32": uint32},
)
# They tune ttnn's own kernels, whose work torch does here.
WormholeComputeKernelConfig = SDPAProgramConfig = SimpleNamespace
CloseDevice, copy_host_to_device_tensor = close_device, copy
# A composer says which axes lie along the mesh, just as a mapper does.
ConcatMeshToTensor, ConcatMesh2dToTensor = ShardTensorToMesh, ShardTensor2dMesh

__all__ = [  # noqa: RUF022
    "BufferType", "ConcatMesh2dToTensor", "ConcatMeshToTensor", "CoreCoord", "CoreGrid", "CoreRange", "CoreRangeSet",
    "DRAM_MEMORY_CONFIG", "DataType", "Device", "FabricConfig", "GetNumAvailableDevices", "L1_MEMORY_CONFIG", "Layout",
    "MathFidelity", "MemoryConfig", "MeshDevice", "MeshShape", "ROW_MAJOR_LAYOUT", "ReplicateTensorToMesh", "Shape",
    "ShardOrientation", "ShardSpec", "ShardStrategy", "ShardTensor2dMesh", "ShardTensorToMesh", "TILE_LAYOUT",
    "TILE_SIZE", "Tensor", "TensorMemoryLayout", "WormholeComputeKernelConfig", "abs", "add", "all_gather",
    "all_reduce", "argmax", "as_tensor", "bfloat16", "bfloat4_b", "bfloat8_b", "clone", "close_device",
    "close_mesh_device", "concat", "copy", "create_sharded_memory_config", "deallocate", "div", "divide", "empty",
    "exp", "float16", "float32", "from_device", "from_torch", "full", "gelu", "get_memory_config", "get_num_devices",
    "int32", "is_sharded", "log", "matmul", "max", "maximum", "mean", "min", "minimum", "mul", "multiply", "neg",
    "num_cores_to_corerangeset", "ones", "ones_like", "open_device", "open_mesh_device", "pad", "permute", "rand",
    "reciprocal", "relu", "repeat", "repeat_interleave", "reshape", "rsqrt", "set_fabric_config", "set_num_devices",
    "sigmoid", "silu", "slice", "softmax", "split_work_to_cores", "sqrt", "squeeze", "sub", "subtract", "sum",
    "synchronize_device", "tanh", "to_device", "to_layout", "to_memory_config", "to_torch", "transpose", "typecast",
    "uint16", "uint32", "uint8", "unsqueeze", "upsample", "zeros", "zeros_like",
    "addcmul", "ceil", "clamp", "cos", "embedding", "eq", "floor", "gather", "ge", "gt", "layer_norm", "le", "linear",
    "lt", "ne", "rms_norm", "sin", "softplus", "sort", "square", "topk",
    "CloseDevice", "SDPAProgramConfig", "copy_host_to_device_tensor",
    "FabricReliabilityMode", "UnaryOpType", "get_device_tensors", "pow", "where",
]  # fmt: skip

gaps.check_calls(globals())
__getattr__ = gaps.absent(
    __name__,
    "It has the host calls around TT-Lang's kernels, and none for Metalium's C++ ones.",
    {"trace": "Nothing is recorded to be replayed. Make the calls again: their kernels are cached."},
)
_ttnn = gaps.module(f"{__name__}._ttnn")
gaps.module(f"{__name__}._ttnn.multi_device", SystemMeshDescriptor=SystemMeshDescriptor)
device = gaps.module(f"{__name__}.device", get_max_worker_l1_unreserved_size=get_max_worker_l1_unreserved_size)
transformer = gaps.module(f"{__name__}.transformer", scaled_dot_product_attention=_attention)
gaps.check_calls(vars(transformer))
