import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import samples
from tests.parallel.fixed_model import FixedModel
from tests.parallel.model import Model
from tests.ranks import SIZE, layer_routes, on
from tests.reference import SUMMABLE

pytestmark = pytest.mark.mpi


@st.composite
def models(draw, dtypes):
    experts = draw(st.integers(1, 40))
    ranks = st.lists(st.integers(0, SIZE - 1), min_size=experts, max_size=experts)
    # The reference's time doubles with each rank that has copies.
    lists = st.lists(st.integers(max(0, SIZE - 6), SIZE - 1), min_size=1, unique=True)
    copies = st.lists(st.integers(0, SIZE - 1) | lists, min_size=experts, max_size=experts)
    most = max(6, 96 // SIZE)
    return Model(
        tokens=draw(st.lists(st.just(0) | st.integers(1, most), min_size=SIZE, max_size=SIZE)),
        width=draw(st.integers(1, 150)),
        topk=draw(st.integers(1, 9)),
        experts=experts,
        dtype=draw(st.sampled_from(dtypes)),
        weight_dtype=draw(st.sampled_from(["f4", "f8", "f2"])),
        alignment=draw(st.sampled_from([1, 1, 3, 16])),
        placement=draw(st.none() | ranks | copies),
        rank_invariant=draw(st.booleans()),
        capacity=draw(st.none() | st.integers(0, 20)),
        drop=draw(st.sampled_from(["position", "weight"])),
        skew=draw(st.sampled_from([0, 1, 10])),
        layout=draw(st.sampled_from(samples.LAYOUTS)),
        started=draw(st.booleans()),
        seed=draw(st.integers(0, 999)),
    )


@layer_routes
@given(data=st.data())
def test_random_layers_match_the_reference(backend, group, data):
    swapped = [np.dtype(">f2"), np.dtype(">f8")] if backend.name == "cpu" else []
    data.draw(models(SUMMABLE + swapped)).join(backend, group).everything()


@on("cpu/shm", "cpu/mpi", "emulated/nccl")
@given(data=st.data())
def test_random_fixed_layers_match_the_reference(backend, group, data):
    drawn = data.draw(models(SUMMABLE))
    options = {it.name: getattr(drawn, it.name) for it in dataclasses.fields(drawn)}
    options |= {"capacity": None, "max_rows": data.draw(st.none() | st.integers(0, 60))}
    options["max_tokens"] = max(drawn.tokens) + data.draw(st.integers(1, 3))
    FixedModel(**options, overflow="drop").join(backend, group).round_trip()
