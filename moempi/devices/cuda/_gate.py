"""Launch the top-k gate."""

from moempi.devices._dtypes import INT32, wide_float
from moempi.devices._interface import GateOptions
from moempi.devices.cuda._array import DeviceArray
from moempi.devices.cuda._base import CudaBase
from moempi.devices.cuda._launch import WARP, blocks_for, declare_formats, vector_width

# These mirror the kernel's source.
GATE_WARPS = 4
SHARED_LIST = 1088

SPILL_BYTES = 256 << 20
"""Where the warps' lists do not fit in shared memory, the grid shrinks until they fit in this."""

_TOPK_GATE = declare_formats("gate.cu", "topk_gate")


def topk_gate(
    device: CudaBase,
    logits: DeviceArray,
    bias: DeviceArray | None,
    options: GateOptions,
    scores: DeviceArray | None = None,
) -> tuple[DeviceArray, DeviceArray]:
    num_tokens, num_experts = logits.shape
    shape, wide = (num_tokens, options.k), wide_float(logits.dtype)
    ids, weights = device.result(shape, INT32), device.result(shape, wide)

    width = vector_width(logits.address, num_experts * logits.dtype.itemsize)
    entries = num_experts + (2 * options.num_groups if options.num_groups > 1 else 0)
    length = -(-entries // 4) * 4
    blocks, spill = blocks_for(num_tokens, GATE_WARPS), None
    if length > SHARED_LIST:
        per_block = GATE_WARPS * length
        blocks = min(blocks, max(1, SPILL_BYTES // (per_block * wide.itemsize)))
        spill = device.empty((blocks, per_block), wide)

    arguments = (
        *(logits, num_tokens, num_experts, bias, options.k, options.sigmoid, options.normalize),
        *(options.num_groups, options.topk_groups, wide.type(options.scaling)),
        *(width, length, spill, ids, weights, scores),
    )
    device.launch(_TOPK_GATE[logits.dtype], blocks, (WARP, GATE_WARPS), *arguments)
    return ids, weights
