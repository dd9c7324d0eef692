"""Small batches on the host, which take the exchange with fixed shapes if all ranks share memory.

For a few tokens, counting and planning cost far more than moving them. Results have the same bits
either way, and the usual exchange takes over when any rank's batch is too large.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np

from moempi.comm.control._signature import Signature, on_host
from moempi.devices._buffer import Buffer
from moempi.devices._device import Device
from moempi.devices._dtypes import INT32, INT64
from moempi.devices._fixed import HEADER_WORDS
from moempi.devices._kernels import Segments, metadata_width
from moempi.parallel._batch import Batch
from moempi.parallel._counts import count_routes, make_plan
from moempi.parallel._expert_map import Paths
from moempi.parallel._inputs import DispatchArguments, Layer, plan_of
from moempi.parallel._plan import Plan, PostedPlan
from moempi.parallel._posts import Posts, lay_out, slab_bytes

if TYPE_CHECKING:
    from moempi.comm._collective import Collective

SLAB_BYTES = 1 << 19
"""For each rank, in each half."""
MOST_TOKENS = 128
_MOST_PADDING = 1 << 16
_MOST_SHAPES = 16


def dispatch(call: Collective, layer: Layer, given: DispatchArguments) -> Batch | None:
    """The batch if every rank's is small. Otherwise ``POSTED`` says if the call has had a round."""
    device, signature, ids = given.device, given.signature, given.ids
    try:
        posts = layer.posts[signature.digest, device]
    except KeyError:
        if len(layer.posts) == _MOST_SHAPES:
            layer.posts.clear()
        posts = layer.posts[signature.digest, device] = _make_posts(layer, device, given)
    if posts is None or len(ids) > posts.layout.max_tokens:
        return None
    inbox = posts.post(given.sources, ids, given.weights)
    if inbox is None:
        return None  # Counting the ids will say what is wrong.
    call.phase("agree")
    call.flags, call.device = call.flags | call.POSTED, device
    call.meet(on_host(call.operation, signature), 0, False)
    if call.flags & call.COUNTED:
        return None

    call.phase("expand")
    arrays, kernels, middle = device.arrays, posts.kernels, posts.layout.num_local + 1
    weights, offsets = posts.new_weights(), posts.new_offsets()
    ids = arrays.result(ids.shape, ids.dtype)
    maps = _, num_rows, _, _, _ = kernels.map(inbox.routing, weights, offsets, ids)
    runs = np.array(kernels.runs(maps), INT64)
    try:
        outs = []
        for source in given.sources:
            outs.append(arrays.result((num_rows, source.shape[1]), source.dtype))
        kernels.expand(maps, inbox.sources, outs)
        routing = np.array(inbox.routing)
        if call.totals is not None:
            call.totals[layer.experts.local_experts] = runs[middle:]
        call.phase("commit")
        call.commit_without_windows()
    except Exception:
        layer.load[layer.experts.local_experts] -= runs[middle:]
        raise
    layer.state.dispatches = serial = layer.state.dispatches + 1
    plan, give = PostedPlan(posts, maps, serial, given.leading, routing, ids.dtype), arrays.give
    if len(given.leading) != 1:
        ids = ids.reshape((*given.leading, ids.shape[1]))
    x, scale = give(outs[0]), give(outs[1]) if len(outs) > 1 else None
    counts, starts = runs[middle:], runs[:middle]
    return Batch(x, give(weights[:num_rows]), scale, counts, starts, give(offsets), give(ids), plan)


def _make_posts(layer: Layer, device: Device, given: DispatchArguments) -> Posts | None:
    """What takes batches like this one, up to some number of tokens. All ranks find the same."""
    if layer.slab is None or given.capacity is not None:
        return None
    rows = [(source.shape[1], source.dtype) for source in given.sources]
    options = given.weights.dtype, layer.alignment, layer.rank_invariant
    one = lay_out(layer.experts, given.ids.shape[1], 1, *options)
    # The sums that go back are likely to be as wide, and are never under two bytes a value.
    back = rows[0][0] * max(rows[0][1].itemsize, 2)
    room = min(SLAB_BYTES * one.size // slab_bytes(one, rows, back), MOST_TOKENS)
    if room < 1 or layer.experts.experts_by_rank.shape[1] * layer.alignment > _MOST_PADDING:
        return None
    layout = lay_out(layer.experts, one.topk, room, *options)
    return Posts(device, layer.experts, layout, rows, layer.slab, layer.load)


def combine(
    call: Collective,
    device: Device,
    plan: PostedPlan,
    y: Buffer,
    weighted: bool,
    signature: Signature,
) -> Buffer | None:
    """The sums, or on every rank None if the slab has no room for rows like these."""
    posts, leading, width = plan.posts, plan.leading, y.shape[1]
    returning = posts.returning(width, y.dtype)
    if len(returning) < plan.maps[-1]:
        return None
    out = device.arrays.result((math.prod(leading), width), y.dtype)
    signature = on_host(call.operation, signature)
    posts.combine(call, plan.maps, y, weighted, returning, out, signature, plan.serial)
    return out if len(leading) == 1 else out.reshape((*leading, width))


def full_plan(handle: object, layer: Layer, device: Device) -> Plan:
    """A handle's plan for the usual exchange. A small batch makes one with no other rank's help."""
    plan = plan_of(handle, layer, device)
    if isinstance(plan, Plan):
        return plan
    if plan.full is None:
        plan.full = _replay(layer, plan)
    return plan.full


def _replay(layer: Layer, small: PostedPlan) -> Plan:
    """Take each rank's steps of a usual dispatch, as far as they concern this one."""
    device, experts, layout = small.posts.device, layer.experts, small.posts.layout
    kernels, rank, slots = device.kernels, experts.rank, layout.max_tokens * layout.topk
    middle = HEADER_WORDS + slots * layout.weights.itemsize // 4
    counted, weights = [], []
    for source, words in enumerate(np.asarray(small.routing)):
        shape, order = (layout.max_tokens, layout.topk), [*range(experts.size), source]
        order.remove(source)
        ids = words[middle : middle + slots].reshape(shape)[: words[1]]
        weights.append(words[HEADER_WORDS:middle].view(layout.weights).reshape(shape)[: words[1]])
        paths = Paths(False, order[:-1], [], order, order)
        counted.append(count_routes(device, experts, paths, ids, layer.rank_invariant))
    theirs = np.stack([it.numbers[rank] for it in counted])
    known = experts.direct, counted[rank], theirs, weights[rank]
    plan, _ = make_plan(layer, device, *known, small.serial, small.leading, small.id_dtype)

    runs = plan.layout.offsets[:-1].astype(INT32), plan.layout.counts.astype(INT32)
    padding = None if plan.labels is None else (Segments[Buffer](*runs), plan.labels)
    first_rows, width = (
        plan.layout.first_rows.astype(INT32),
        metadata_width(layout.topk, layout.weights),
    )
    for source, it in enumerate(counted):
        metadata, starts = np.empty((it.send.total, width), INT32), np.array(it.send.starts, INT32)
        index = plan.direct.map if source == rank else np.empty(weights[source].shape, INT32)
        kernels.pack_metadata(it.routes, weights[source], source, starts, metadata, index)
        span, both = plan.direct.recv.spans[source], (plan.weights, plan.weights)
        maps = it.tables.local, first_rows, plan.tokens[span], plan.rows[span]
        kernels.read_metadata(metadata[it.send.spans[rank]], *maps, both, padding)
        padding = None
    return plan
