"""The plain reference of ``model.py``, for the layer with fixed shapes."""

from dataclasses import dataclass

import numpy as np

from tests.parallel.model import Model
from tests.reference import assert_same, wide


@dataclass
class FixedModel(Model):
    max_tokens: int = 12
    max_rows: int | None = None
    overflow: str = "raise"
    fp8: bool = False

    def join(self, backend, group):
        super().join(backend, group)
        options = {"max_rows": self.max_rows, "overflow": self.overflow, "fp8": self.fp8}
        like = backend.put(self.x[:1])
        self.fixed = self.ep.fixed(like, self.ids.shape[1], self.max_tokens, **options)
        return self

    def follow(self, other):
        """Use another model's layer."""
        self.fixed = other.fixed
        return self.use(other.backend, other.ep, other.rank)

    def inputs(self):
        return [self.put(a[self.mine]) for a in (self.x, self.ids, self.weights)]

    def whole_blocks(self, rows):
        return rows - rows % self.alignment

    def fitting(self):
        """The ids, less the slots whose rows would lie past ``max_rows`` on their expert's rank."""
        kept = self.ids.astype(np.int64 if self.ids.dtype.kind == "u" else self.ids.dtype)
        turns = np.concatenate([rank + np.arange(n) for rank, n in enumerate(self.tokens)])
        self.ranks, used = np.full(self.ids.shape, -1), [0] * len(self.tokens)
        for expert, ranks in enumerate(self.holders):
            for copy, rank in enumerate(ranks):
                slots = np.argwhere((self.ids == expert) & (turns[:, None] % len(ranks) == copy))
                self.ranks[tuple(slots.T)] = rank
                room = (
                    len(slots)
                    if self.max_rows is None
                    else self.whole_blocks(self.max_rows) - used[rank]
                )
                kept[tuple(slots[max(0, room) :].T)] = -1
                used[rank] += -(-len(slots) // self.alignment) * self.alignment
        return kept

    def dispatch(self, given=None):
        self.kept, self.batch = self.fitting(), self.fixed.dispatch(*(given or self.inputs()))
        self.check_batch(self.batch, self.x)
        return self.batch

    def check_batch(self, batch, x, scale=None):
        get, wanted = self.backend.get, self.rows_of(x)
        offsets = np.minimum(wanted.offsets, self.whole_blocks(len(batch.x)))
        rows = slice(offsets[-1])
        worst = len(self.tokens) * self.max_tokens * min(self.ids.shape[1], len(self.local))
        if self.max_rows is None:
            assert worst <= len(batch.x) <= worst + len(self.local) * (self.alignment - 1)
        else:
            assert len(batch.x) == self.max_rows
        assert_same(get(batch.x)[rows], wanted.tokens[rows])
        assert_same(get(batch.weights)[rows], wanted.probs[rows].astype(wide(self.x.dtype)))
        if scale is None:
            assert batch.scale is None
        else:
            assert_same(get(batch.scale)[rows], self.rows_of(scale).tokens[rows])
        counts = np.array([(self.served_here() == expert).sum() for expert in self.local], np.int64)
        assert_same(batch.counts, counts)
        assert_same(batch.offsets, offsets)
        assert_same(get(batch.device_offsets), offsets.astype("i4"))
        assert_same(get(batch.topk_idx), self.kept[self.mine])
        runs = zip(self.local, offsets, counts, strict=False)
        assert list(batch.segments()) == [(e, slice(start, start + n)) for e, start, n in runs]

    def combine(self, weighted=True, lost=()):
        """``lost`` are the tokens, among those of all ranks, that a fault has touched."""
        by_slot, rows = self.slot_values(self.width, self.dtype)
        y = np.full((len(self.batch.x), self.width), np.nan, self.dtype)
        y[: len(rows)] = rows[: len(y)]
        out = self.fixed.combine(self.put(y), self.batch.handle, weighted=weighted)
        wanted = self.sums(by_slot, weighted)
        wanted[np.isin(np.arange(len(self.x)), lost)[self.mine]] = np.nan
        assert_same(self.backend.get(out), wanted)

    def round_trip(self):
        self.dispatch()
        self.combine()
