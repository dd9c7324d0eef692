"""Launch the top-k gate."""

from moempi.devices._dtypes import INT32, DType, wide_float
from moempi.devices._kernels import GateOptions
from moempi.devices.cuda._base import KernelBase
from moempi.devices.cuda._buffer import DeviceArray
from moempi.devices.cuda._launch import WARP, blocks_for, declare_formats, planned, vector_width

# These mirror the kernel's source.
GATE_WARPS = 4
SHARED_LIST = 1088

SPILL_BYTES = 256 << 20
"""Where the warps' lists do not fit in shared memory, the grid shrinks until they fit in this."""

_TOPK_GATE = declare_formats("gate.cu", "topk_gate")


def topk_gate(
    gpu: KernelBase,
    logits: DeviceArray,
    bias: DeviceArray | None,
    options: GateOptions,
    scaling: float,
    scores: DeviceArray | None = None,
) -> tuple[DeviceArray, DeviceArray]:
    num_tokens, num_experts = logits.shape
    lists = options.num_groups, bias is not None
    plan = _plan(num_tokens, num_experts, logits.dtype, logits.address % 16, *lists)
    wide, blocks, width, length = plan
    shape = (num_tokens, options.k)
    ids, weights = gpu.arrays.result(shape, INT32), gpu.arrays.result(shape, wide)
    spill = gpu.arrays.empty((blocks, GATE_WARPS, length), wide) if length > SHARED_LIST else None
    arguments = (
        *(logits, num_tokens, num_experts, bias, *map(int, options), wide.type(scaling)),
        *(width, length, spill, ids, weights, scores),
    )
    gpu.launch(_TOPK_GATE[logits.dtype], blocks, (WARP, GATE_WARPS), *arguments)
    return ids, weights


@planned
def _plan(
    num_tokens: int,
    num_experts: int,
    dtype: DType,
    misalignment: int,
    num_groups: int,
    biased: bool,
) -> tuple[DType, int, int, int]:
    """The dtype to compute in, the blocks, the bytes in a load, and the length of a warp's list."""
    wide, blocks = wide_float(dtype), blocks_for(num_tokens, GATE_WARPS)
    entries = (1 + biased) * num_experts + (2 * num_groups if num_groups > 1 else 0)
    length = -(-entries // 4) * 4
    if length > SHARED_LIST:
        blocks = min(blocks, max(1, SPILL_BYTES // (GATE_WARPS * length * wide.itemsize)))
    return wide, blocks, vector_width(misalignment, num_experts * dtype.itemsize), length
