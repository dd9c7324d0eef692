"""Programs drawn from ordinary habits train as one process does."""

import io
import random

import pytest
import torch
from mpi4py import MPI
from torch.optim.swa_utils import AveragedModel

import moempi
from moempi.torch import average_gradients, clip_grad_norm_, full_state_dict
from tests.torch import loop, toy
from tests.torch.test_following import heat

pytestmark = pytest.mark.mpi

OPTIMIZERS = [
    lambda it: torch.optim.AdamW(it, lr=0.01, eps=1e-4),
    lambda it: torch.optim.SGD(it, lr=0.02, momentum=0.9, weight_decay=0.01),
    lambda it: torch.optim.Adagrad(it, lr=0.01, eps=1e-4),
    lambda it: torch.optim.NAdam(it, lr=0.01, eps=1e-4),
]


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


class Program:
    """With no group it is the reference, which draws the same numbers and skips what is ours."""

    def __init__(self, seed, group=None, ranks=None):
        self.draw, self.group, self.ranks = (draw := random.Random(seed)), group, ranks
        self.grouped, self.ddp, self.chunks = (
            draw.random() < 0.5,
            draw.random() < 0.4,
            draw.choice([1, 2]),
        )
        self.make_optimizer = draw.choice(OPTIMIZERS)
        self.start(
            loop.pair(ranks or MPI.COMM_SELF, self.grouped, chunks=self.chunks)[group is None]
        )
        self.average = AveragedModel(self.model)

    def start(self, model):
        self.model, self.optimizer = model, self.make_optimizer(model.parameters())
        self.wrapped = loop.under_ddp(model) if self.ddp and self.group else model

    def step(self, number):
        draw, group, model = self.draw, self.group, self.wrapped
        heat(self.model, draw.randrange(toy.E))
        self.optimizer.zero_grad(set_to_none=draw.random() < 0.5)
        for left in reversed(range(draw.randint(1, 3))):
            quiet, averaged = draw.random() < 0.5 and left > 0, draw.random() < 0.5
            with loop.no_sync(model, quiet):
                loop.loss(model, 10 * number + left, group).backward()
            if group and (averaged or not (left or self.ddp)):
                average_gradients(model, group)
            self.rebalance(0.3 * averaged)
        if draw.random() < 0.5:
            clip = torch.nn.utils.clip_grad_norm_
            clip_grad_norm_(model, 1.0, group) if group else clip(model.parameters(), 1.0)
        if draw.random() < 0.9:
            self.optimizer.step()
        self.average.update_parameters(self.model)
        self.rebalance(0.4)
        if draw.random() < 0.25 and group:
            self.resume()

    def rebalance(self, chance):
        for layer in self.model.layers:
            wanted, named = self.draw.random() < chance, self.draw.random() < 0.5
            spare_slots = self.draw.choice([None, 0, 1, 2])
            if wanted and self.group:
                layer.rebalance(self.optimizer if named else None, spare_slots=spare_slots)

    def resume(self):
        """As a new job would, from whole weights, the placements and each rank's moments."""

        def made():
            placements = (it.ep.placement for it in self.model.layers)
            eps = (moempi.ExpertParallel(toy.E, self.ranks, placement=it) for it in placements)
            return toy.Model(
                lambda: toy.layer(next(eps), self.grouped, chunks=self.chunks)
            ).double()

        wholes = [full_state_dict(it) for it in (self.model, self.average)]
        weights, averaged = reloaded(MPI.COMM_WORLD.bcast(wholes))
        moments = reloaded(self.optimizer.state_dict())
        self.start(made())
        self.average = AveragedModel(self.model)
        self.model.load_state_dict(weights)
        self.average.load_state_dict(averaged)
        self.optimizer.load_state_dict(moments)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(it, marks=pytest.mark.long) for it in range(2, 14))]
)
def test_a_drawn_program_follows_one_process(seed, lag, torch_world):
    with torch_world.split(torch_world.rank // (2, 99, 3)[seed % 3]) as ranks:
        ours, theirs = Program(seed, torch_world, ranks), Program(seed)
        for number in range(7):
            ours.step(number), theirs.step(number)
    loop.assert_same_weights(ours.model, theirs.model, atol=1e-8)
    wanted = dict(theirs.average.named_parameters())
    for name, parameter in ours.average.named_parameters():
        torch.testing.assert_close(parameter, wanted[name], rtol=0, atol=1e-8)
