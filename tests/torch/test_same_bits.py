"""Every public call gives the same bits for tensors as for NumPy arrays."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch

import moempi
from tests.torch.stand_in import StandIn

pytestmark = pytest.mark.mpi

T, H, E, K = 9, 130, 6, 2


def to_tensor(array):
    flat = torch.tensor(np.frombuffer(array.tobytes(), np.uint8))
    dtype = getattr(torch, array.dtype.name)
    return (
        flat.view(dtype).view(array.shape) if array.size else torch.empty(array.shape, dtype=dtype)
    )


@pytest.fixture(params=["cpu", "emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def tensors(request, monkeypatch):
    """``put`` and ``get`` between host tensors and each kind of device."""
    if request.param == "emulated":
        return StandIn(monkeypatch)
    if request.param == "cpu":
        return SimpleNamespace(put=lambda tensor: tensor, get=lambda tensor: tensor)
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    torch.cuda.set_device(moempi.select_device())

    def get(tensor):
        assert tensor.is_cuda
        return tensor.cpu()

    return SimpleNamespace(put=torch.Tensor.cuda, get=get)


def data(put, rank, tokens=T):
    random = np.random.default_rng(rank)
    x = random.standard_normal((tokens, H)).astype(ml_dtypes.bfloat16)
    ids = random.random((tokens, E)).argsort(1)[:, :K].copy()
    return put(x), put(ids), put(random.random((tokens, K), np.float32))


def permuting(put, group):
    x, ids, weights = data(put, 0)
    q, scale = moempi.quantize_fp8(x)
    yield from moempi.moe_permute(q, scale, ids, weights, E, None, 4, return_expert_indices=True)
    rows, rowmap, probs, none = moempi.moe_permute(x, None, ids, weights, E)
    yield none
    yield from moempi.moe_unpermute(rows, rowmap, ids, probs, T, E, using_weighted_combine=True)


def counting(put, group):
    _, ids, weights = data(put, 0)
    yield (counts := moempi.number_count(ids, E))
    yield moempi.assign_pos(
        ids, put(np.bincount(data(np.array, 0)[1].ravel(), minlength=E).cumsum())
    )
    yield (quota := moempi.limit_by_capacity(counts, [2] * E, 1))
    yield moempi.prune_gate_by_capacity(ids, quota, E, 1)
    yield moempi.random_routing(ids, weights, put(np.linspace(0, 1, T, dtype=np.float32)))


def gating(put, group):
    logits = put(np.random.default_rng(0).standard_normal((2, 3, E)).astype(np.float16))
    yield from moempi.topk_gate(logits, K, score="sigmoid", bias=put(np.linspace(0, 1, E)))


def quantizing(put, group):
    q, scale = moempi.quantize_fp8(data(put, 0)[0], ue8m0=True)
    yield from (q, scale, moempi.dequantize_fp8(q, scale, torch.bfloat16))


def exchanging(put, group):
    rank, size = group.rank, group.size
    local = np.arange(size) + rank
    wanted = moempi.exchange_counts(put(local), group)
    yield (rows := moempi.global_scatter(data(put, rank, local.sum())[0], local, wanted, group))
    yield moempi.global_gather(rows, put(local), wanted, group)
    yield moempi.all_gather(data(put, rank, rank)[0], group)
    x, out = data(put, rank, size)[0], data(put, 9, size)[0]
    yield moempi.partial_allgather(x, group)
    yield moempi.partial_sendrecv(x, (rank + 1) % size, out, (rank - 1) % size, 2, 1, group)
    if rank == 0 and size > 1:
        moempi.partial_send(x, 1, 2, 0, group)
    elif rank == 1:
        moempi.partial_recv(out, 0, 2, 0, group)
    yield moempi.partial_allgather(x, group, out=x)


def routing(put, group):
    ep = moempi.ExpertParallel(E, group, alignment=4)
    x, ids, weights = data(put, group.rank, 0 if group.rank == 1 else T)
    batch = ep.dispatch(x, ids, weights, scale=weights, capacity=3, drop="weight")
    yield from (batch.x, batch.weights, batch.scale, batch.device_offsets, batch.topk_idx)
    yield (out := ep.combine(batch.x, batch.handle))
    yield ep.redispatch(out, batch.handle).x
    yield from ep.combine_backward(x, batch.x, batch.handle)
    yield from ep.dispatch_backward(batch.x, batch.handle, grad_weights=batch.weights)


def strided(put, group):
    x = data(put, group.rank)[0]
    yield moempi.all_gather(x[1::2, 1:], group)
    moempi.partial_allgather(data(put, 9, group.size)[0], group, out=x[: group.size])
    moempi.partial_allgather(x[: group.size, :3], group, out=x[: group.size, 5:11:2])
    yield x


@pytest.mark.parametrize("calls", [permuting, counting, gating, quantizing, exchanging, routing])
def test_results_are_plain_tensors_with_numpys_bits(calls, tensors, group):
    wanted = list(calls(np.array, group))
    results = list(calls(lambda array: tensors.put(to_tensor(array)), group))
    for result, array in zip(results, wanted, strict=True):
        assert result.is_contiguous()
        assert_same(tensors.get(result), array)


def test_strided_inputs_and_outputs(tensors, group):
    if group.size > T:
        pytest.skip("the case has too few rows for this many ranks")
    wanted = list(strided(np.array, group))
    results = list(strided(lambda array: tensors.put(to_tensor(array)), group))
    for result, array in zip(results, wanted, strict=True):
        assert_same(tensors.get(result), array)


def assert_same(tensor, array):
    assert (tensor.shape, tensor.dtype) == (array.shape, getattr(torch, array.dtype.name))
    if array.size:
        assert tensor.reshape(-1).view(torch.uint8).numpy().tobytes() == array.tobytes()


def test_balancing_reads_a_tensor(tensors):
    load = np.array([9, 1, 5, 5])
    placement = moempi.balance_experts(tensors.put(to_tensor(load)), 2)
    assert list(placement) == list(moempi.balance_experts(load, 2))


@pytest.mark.parametrize("first", [np.array, to_tensor])
def test_numpy_and_host_tensors_mix_and_the_first_argument_decides(first, group):
    other = to_tensor if first is np.array else np.array
    ep = moempi.ExpertParallel(E, group)
    plain = ep.dispatch(*data(np.array, group.rank))
    batch = ep.dispatch(data(first, group.rank)[0], *data(other, group.rank)[1:])
    out = ep.combine(other(plain.x), batch.handle)
    assert (type(batch.x), type(out)) == (type(first(plain.x)), type(other(plain.x)))
    for result, array in [(batch.x, plain.x), (out, ep.combine(plain.x, plain.handle))]:
        assert_same(result if torch.is_tensor(result) else to_tensor(result), array)


def test_a_dtype_that_torch_lacks_comes_back_in_numpy(group):
    x, ids, weights = data(to_tensor, group.rank)
    ep, scale = moempi.ExpertParallel(E, group), np.full((T, 1), 3, ">f4")
    batch = ep.dispatch(x, ids, weights, scale=scale)
    assert (type(batch.x), batch.scale.dtype) == (torch.Tensor, scale.dtype)
    assert (batch.scale == 3).all()
