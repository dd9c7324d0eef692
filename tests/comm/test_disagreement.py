"""One rank is wrong, or the ranks differ: all raise alike, and the group works on."""

import contextlib

import numpy as np
import pytest

import moempi
from moempi.devices.cpu._arrays import CpuArrays
from moempi.devices.cpu._pool import POOL
from tests.ranks import RANK, SIZE, WORLD, everywhere, on, several_ranks

pytestmark = pytest.mark.mpi

ODD = min(1, SIZE - 1)


def pick(usual, odd):
    return odd if RANK == ODD else usual


class Calls:
    """Each collective with good arguments, some of which a test replaces on one rank."""

    def __init__(self, backend, group):
        self.backend, self.group = backend, group
        self.ep = moempi.ExpertParallel(2 * SIZE, group)
        self.batch = self.call("dispatch")

    def arguments(self, name):
        x, ones = np.ones((2 * SIZE, 4), "f4"), [1] * 2 * SIZE
        ids = np.arange(2 * SIZE)[:, None]
        handle = None if name == "dispatch" else self.batch.handle
        return {
            "exchange_counts": {"local_count": ones},
            "global_scatter": {"x": x, "local_count": ones, "global_count": ones},
            "global_gather": {"x": x, "local_count": ones, "global_count": ones},
            "all_gather": {"x": x},
            "partial_allgather": {"x": x},
            "dispatch": {"x": x, "topk_idx": ids, "topk_weights": np.ones(ids.shape, "f4")},
            "redispatch": {"x": x, "handle": handle},
            "combine": {"y": x, "handle": handle},
            "dispatch_backward": {"grad_rows": x, "handle": handle},
            "combine_backward": {"grad_out": x, "y": x, "handle": handle},
            "load": {},
        }[name]

    def prepare(self, name, *, on_host=False, **changes):
        arguments = self.arguments(name) | changes
        for key, value in arguments.items():
            if type(value) is np.ndarray and not on_host:
                arguments[key] = self.backend.put(value)
        if hasattr(self.ep, name):
            return lambda: getattr(self.ep, name)(**arguments)
        return lambda: getattr(moempi, name)(**arguments, group=self.group)

    def call(self, name, **changes):
        return self.prepare(name, **changes)()

    @contextlib.contextmanager
    def raises(self, error, message):
        with pytest.raises(error, match=message) as caught:
            yield
        assert caught.type is error
        texts = moempi.all_gather(np.array(str(caught.value), "U2000"), self.group)
        assert len(set(texts)) == 1
        assert (self.backend.get(self.call("combine")) == 1).all()


@pytest.fixture
def calls(backend, group):
    return Calls(backend, group)


FIRST_ARGUMENTS = {
    "global_scatter": "x",
    "global_gather": "x",
    "all_gather": "x",
    "partial_allgather": "x",
    "dispatch": "x",
    "redispatch": "x",
    "combine": "y",
    "dispatch_backward": "grad_rows",
    "combine_backward": "y",
}
ROWS = 2 * SIZE


@everywhere
def test_a_non_array(calls):
    for name, argument in (FIRST_ARGUMENTS | {"exchange_counts": "local_count"}).items():
        with calls.raises(TypeError, f"^rank {ODD}: {argument} is of type NoneType"):
            calls.call(name, **pick({}, {argument: None}))


@everywhere
def test_bad_values(calls):
    wrong_rows = np.ones((ROWS + 1, 4), "f4")
    for name, changes, error, message in [
        (
            "global_scatter",
            {"x": wrong_rows},
            ValueError,
            f"x has {ROWS + 1} rows, but local_count",
        ),
        ("global_gather", {"x": wrong_rows}, ValueError, "x has .* rows, but global_count"),
        ("global_scatter", {"global_count": [1]}, ValueError, "global_count has 1 entries"),
        ("global_scatter", {"local_count": [-1] * ROWS}, ValueError, r"local_count\[0\] is -1"),
        ("partial_allgather", {"out": wrong_rows}, ValueError, "out has shape"),
        ("partial_allgather", {"out": np.ones((ROWS, 4), "i4")}, TypeError, "out has dtype"),
        ("dispatch", {"x": wrong_rows}, ValueError, "topk_idx has shape"),
        ("dispatch", {"scale": wrong_rows}, ValueError, "scale has shape"),
        ("dispatch", {"topk_idx": np.full((ROWS, 1), ROWS)}, ValueError, "topk_idx: token 0"),
        ("dispatch", {"capacity": -1}, ValueError, "capacity is -1"),
        ("dispatch", {"capacity": 1.25}, TypeError, "capacity is of type float"),
        ("dispatch", {"drop": "random"}, ValueError, "drop is 'random'"),
        ("redispatch", {"x": wrong_rows}, ValueError, "x has shape"),
        ("combine", {"y": wrong_rows}, ValueError, "y has shape"),
        ("combine", {"y": np.ones((ROWS, 4), "i4")}, TypeError, "y has dtype int32"),
        ("combine", {"handle": calls.batch}, TypeError, r"handle is of type Batch; pass batch\."),
        ("dispatch_backward", {"grad_weights": wrong_rows}, ValueError, "grad_weights has shape"),
        ("combine_backward", {"grad_out": wrong_rows}, ValueError, "grad_out has shape"),
        ("combine_backward", {"grad_out": np.ones((ROWS, 4))}, TypeError, "grad_out has dtype"),
    ]:
        with calls.raises(error, f"^rank {ODD}: {message}"):
            calls.call(name, **pick({}, changes))


@several_ranks
@everywhere
def test_another_dtype_or_width(calls):
    for name, argument in FIRST_ARGUMENTS.items():
        extra = ["grad_out"] if name == "combine_backward" else []
        half, brain = (np.ones((ROWS, 4), dtype) for dtype in ("f2", "bfloat16"))
        with calls.raises(ValueError, "^rank 1: the dtype is bfloat16, but float16 on rank"):
            calls.call(name, **dict.fromkeys([argument, *extra], pick(half, brain)))
        wider = dict.fromkeys([argument, *extra], np.ones((ROWS, 5), "f4"))
        with calls.raises(ValueError, "^rank 1: the (width|row shape|shape) is .*5.*, but .*4"):
            calls.call(name, **pick({}, wider))


@several_ranks
@everywhere
def test_other_options(calls):
    two = {"topk_idx": np.tile([0, 1], (ROWS, 1)), "topk_weights": np.ones((ROWS, 2), "f4")}
    for name, changes, message in [
        ("dispatch", two, "the k is 2, but 1"),
        ("dispatch", {"topk_weights": np.ones((ROWS, 1))}, "the weight dtype is float64"),
        ("dispatch", {"capacity": 3}, "the capacity is 3, but None"),
        ("dispatch", {"drop": "weight"}, "the drop is weight, but position"),
        ("dispatch", {"scale": np.ones((ROWS, 1), "f4")}, "the scale of a token is 1 x float32"),
        ("combine", {"weighted": False}, "the weighted flag is False, but True"),
        ("combine_backward", {"weighted": False}, "the weighted flag is False"),
        (
            "dispatch_backward",
            {"grad_weights": np.ones(ROWS)},
            "the grad weights argument is given",
        ),
        ("exchange_counts", {"local_count": [1] * SIZE}, "the number of experts a rank is 1"),
        ("exchange_counts", {"local_count": [1] * (ROWS + 1)}, "local_count has .* entries"),
        ("partial_allgather", {"x": np.ones(SIZE + 1, "f4")}, "x has .* elements; pass a multiple"),
        ("load", {"reset": True}, "the reset flag is True"),
    ]:
        with calls.raises(ValueError, f"^rank 1: {message}"):
            calls.call(name, **pick({}, changes))


@everywhere
def test_counts_that_contradict_a_peer(calls):
    # The totals agree, so only a comparison expert by expert shows it.
    shifted = [2, 0] + [1] * (ROWS - 2)
    message = rf"^rank {ODD}: global_count\[0\] is 2, but the local_count of rank 0 has 1"
    for name in ("global_scatter", "global_gather"):
        with calls.raises(ValueError, message):
            calls.call(name, **pick({}, {"global_count": shifted}))


@several_ranks
@everywhere
def test_another_operation(calls):
    names = [*FIRST_ARGUMENTS, "exchange_counts", "load"]
    for usual, odd in zip(names, names[1:] + names[:1], strict=True):
        with calls.raises(ValueError, f"^rank 1: the operation is {odd}, but {usual} on rank"):
            calls.call(pick(usual, odd))
    with calls.raises(ValueError, "^rank 1: the operation is close, but dispatch"):
        pick(calls.prepare("dispatch"), calls.group.close)()


@several_ranks
@on("emulated/mpi", "emulated/cuda-mpi", "emulated/nccl")
def test_a_host_array_among_device_arrays(calls):
    for name in ("global_scatter", "all_gather", "partial_allgather", "dispatch"):
        with calls.raises(ValueError, "^rank 1: the array location is the host, but a GPU"):
            calls.call(name, on_host=RANK == 1)
    with calls.raises(TypeError, "^rank 1: the arrays are on the host, but the handle's"):
        calls.call("combine", on_host=RANK == 1)


@several_ranks
@everywhere
def test_a_handle_from_another_dispatch_or_layer(calls):
    later, foreign = calls.call("dispatch"), Calls(calls.backend, calls.group).batch
    for name in ("combine", "redispatch", "dispatch_backward", "combine_backward"):
        with calls.raises(ValueError, r"^rank 1: the handle is from dispatch \d+, but from"):
            calls.call(name, **pick({}, {"handle": later.handle}))
        with calls.raises(ValueError, "^rank 1: the handle is from another ExpertParallel"):
            calls.call(name, **pick({}, {"handle": foreign.handle}))


@several_ranks
@on("cpu/shm")
@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"num_experts": 41}, "the number of experts is 41, but 40"),
        ({"placement": [0] * 39 + [1]}, "the placement is"),
        ({"alignment": 8}, "the alignment is 8, but 1"),
        ({"rank_invariant": True}, "the rank invariant flag is True"),
    ],
)
def test_layers_that_differ(calls, odd, message):
    usual = {"num_experts": 40, "group": calls.group}
    with calls.raises(ValueError, f"^rank 1: {message}"):
        moempi.ExpertParallel(**pick(usual, usual | odd))
    layers = moempi.ExpertParallel(**usual), moempi.ExpertParallel(**usual | odd)
    with calls.raises(ValueError, f"^rank 1: {message}"):
        pick(*layers).dispatch(**calls.arguments("dispatch"))


@on("cpu/shm")
@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"num_experts": 2**40}, "num_experts is .* above the limit"),
        ({"alignment": 0}, "alignment is 0"),
        ({"placement": [0, 0, 0, SIZE]}, rf"placement\[3\] is {SIZE}"),
        ({"placement": [0, -1, 0, 0]}, r"placement\[1\] is -1"),
        ({"placement": [0]}, "placement has 1 entries"),
    ],
)
def test_a_bad_layer(calls, odd, message):
    with calls.raises(ValueError, f"^rank {ODD}: {message}"):
        moempi.ExpertParallel(**{"num_experts": 4, "group": calls.group} | pick({}, odd))


@on("cpu/shm")
def test_too_many_expert_rows_are_refused_before_they_are_allocated(calls):
    ep = moempi.ExpertParallel(2 * SIZE, calls.group, alignment=2**30)
    with calls.raises(ValueError, "^rank 0: 2,147,483,648 expert rows are above the limit"):
        ep.dispatch(**calls.arguments("dispatch"))


@contextlib.contextmanager
def allocations_failing(backend, after):
    """Make this rank's allocations fail, once it has made some."""
    if backend.name == "emulated":
        with backend.runtime.failing_allocations(after):
            yield
        return
    real, left = POOL.empty, iter(range(after))

    def empty(shape, dtype):
        if next(left, None) is None:
            raise MemoryError("none is left")
        return real(shape, dtype)

    with pytest.MonkeyPatch.context() as patch:
        for name in "empty", "result":
            patch.setattr(CpuArrays, name, staticmethod(empty))
        yield


@on("cpu/mpi", "cpu/shm", "emulated/mpi", "emulated/cuda-mpi", "emulated/nccl")
@pytest.mark.parametrize("name", [*FIRST_ARGUMENTS, "dropping"])
def test_any_allocation_may_fail(calls, name):
    changes = {"grad_weights": np.ones(ROWS, "f2")} if name == "dispatch_backward" else {}
    if name == "dropping":
        name, changes = "dispatch", {"capacity": SIZE - 1, "drop": "weight"}
    failures = []
    for after in range(200):
        call = calls.prepare(name, **changes)
        try:
            with pick(contextlib.nullcontext(), allocations_failing(calls.backend, after)):
                call()
            break
        except MemoryError as error:
            failures.append(str(error))
    assert 0 < len(failures) < 200
    assert all(message.startswith(f"rank {ODD}: ") for message in failures)
    assert (calls.backend.get(calls.call("combine")) == 1).all()


@on("cpu/shm")
def test_a_result_that_no_machine_could_hold(calls):
    ep = moempi.ExpertParallel(1, calls.group, alignment=2**22, placement=[ODD])
    with calls.raises(MemoryError, f"^rank {ODD}: cannot allocate"):
        ep.dispatch(np.ones((1, 2**20)), np.zeros((1, 1), int), np.ones((1, 1), "f4"))


def test_errors_on_several_ranks_are_all_named():
    with pytest.raises(TypeError, match=r"^rank 0: x is of type str") as caught:
        moempi.all_gather("text" if RANK % 2 == 0 else 7, WORLD)
    assert ("\nrank 1: x is of type int" in str(caught.value)) == (SIZE > 1)
    assert ("(likewise rank" in str(caught.value)) == (SIZE > 2)
