"""A small model with two ``MoE`` layers, and the same in plain torch."""

import torch
from torch import nn
from torch.nn import functional

import moempi
from moempi.torch import GroupedSwiGLU, MoE
from tests.torch import dense

H, INNER, E, K = 8, 16, 6, 2


def swiglu(x, gate_up_proj, down_proj):
    gate, up = functional.linear(x, gate_up_proj).chunk(2, -1)
    return functional.linear(functional.silu(gate) * up, down_proj)


class SwiGLU(nn.Module):
    """One expert, with the keys that ``GroupedSwiGLU`` gives it."""

    def __init__(self, expert=None, width=H, inner=INNER):
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.randn(2 * inner, width) / width**0.5)
        self.down_proj = nn.Parameter(torch.randn(width, inner) / inner)

    def forward(self, x):
        return swiglu(x, self.gate_up_proj, self.down_proj)


class PlainMoE(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.shared_expert = nn.Linear(H, E, bias=False), nn.Linear(H, H)
        self.experts = nn.ModuleList(SwiGLU() for _ in range(E))
        self.register_buffer("bias", torch.zeros(E))
        self.load = torch.zeros(E)

    def forward(self, x):
        wide = torch.promote_types(x.dtype, torch.float32)
        with torch.autocast(x.device.type, enabled=False):
            logits = x.to(wide) @ self.router.weight.to(wide).T
        ids, weights, scores = dense.gate(logits, K, bias=self.bias)
        self.aux_loss = dense.balancing_loss(ids, scores)
        self.z_loss = logits.logsumexp(-1).square().mean()
        self.load += ids.flatten().bincount(minlength=E).cpu()
        return (dense.layer(x, ids, weights, self.experts) + self.shared_expert(x)).to(x.dtype)

    def update_bias(self, rate, group=None):
        self.bias += rate * (self.load.mean() - self.load).sign().to(self.bias)
        self.load.zero_()


class Model(nn.Module):
    def __init__(self, make_layer):
        super().__init__()
        self.first = nn.Linear(H, H)
        self.layers = nn.ModuleList(make_layer() for _ in range(2))
        self.head = nn.Linear(H, 1)

    def forward(self, x):
        x = self.first(x)
        for layer in self.layers:
            x = x + layer(x)
        return self.head(x)


def layer(ep, grouped=True, **options):
    experts = {"experts": GroupedSwiGLU(ep, H, INNER)} if grouped else {"make_expert": SwiGLU}
    options = {"shared_expert": nn.Linear(H, H), "bias": torch.zeros(E)} | options
    return MoE(ep, H, K, **experts, **options)


def model(ranks, grouped=True, placement=None, seed=0, **options):
    torch.manual_seed(seed)
    ep = moempi.ExpertParallel(E, ranks, placement=placement)
    return Model(lambda: layer(ep, grouped, **options))


def plain(whole):
    """With the weights of a model that one process holds."""
    made = PlainMoE() if isinstance(whole, MoE) else Model(PlainMoE)
    made.load_state_dict(whole.state_dict())
    return made


def batch(step, device="cpu", dtype=torch.float64, tokens=48):
    x = dense.normal(step, tokens, H, device=device, dtype=dtype)
    return x, x[:, :1] * x[:, 1:2]


def full(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
