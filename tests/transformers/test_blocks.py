"""``MoE`` expresses published blocks: with their weights, it gives transformers' results."""

import copy

import pytest
import torch
from torch import nn

import moempi
from moempi.torch import GroupedSwiGLU, MoE, average_gradients
from tests.ranks import WORLD
from tests.torch.dense import normal, share
from tests.transformers.models import EXPERTS, assert_close, build, small_config

pytestmark = pytest.mark.mpi

H, INNER, K, TOKENS = 32, 16, 3, 60
GROUPS = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5}
OUR_GROUPS = {"num_groups": 4, "topk_groups": 2, "scaling": 2.5}
FAMILIES = {
    "mixtral": ({}, {}),
    "qwen3_moe": ({"norm_topk_prob": False}, {"normalize": False}),
    "deepseek_v2": (
        GROUPS | {"topk_method": "group_limited_greedy"},
        OUR_GROUPS | {"normalize": False, "group_top": 1},
    ),
    "deepseek_v3": (GROUPS, OUR_GROUPS | {"score": "sigmoid", "bias": torch.zeros(EXPERTS)}),
    "gpt_oss": ({}, {}),
}


class GptOssExpert(nn.Module):
    def __init__(self, expert):
        super().__init__()
        shapes = {"gate_up_proj": (H, 2 * INNER), "down_proj": (INNER, H)}
        for name, shape in shapes.items():
            self.register_parameter(name, nn.Parameter(torch.empty(shape)))
            self.register_parameter(f"{name}_bias", nn.Parameter(torch.empty(shape[1])))

    def forward(self, x):
        gate, up = (x @ self.gate_up_proj + self.gate_up_proj_bias).unflatten(1, (-1, 2)).unbind(2)
        gate = gate.clamp(max=7)
        hidden = gate * (1.702 * gate).sigmoid() * (1 + up.clamp(-7, 7))
        return hidden @ self.down_proj + self.down_proj_bias


def in_our_names(named):
    ours = {}
    for name, tensor in named:
        if name.startswith("experts."):
            ours |= {f"experts.{index}.{name[8:]}": it for index, it in enumerate(tensor)}
        else:
            name = name.replace("gate.e_score_correction_", "").replace("gate.", "router.")
            ours[name.replace("shared_experts", "shared_expert")] = tensor
    return ours


@pytest.mark.parametrize("family", FAMILIES)
def test_same_output_and_gradients(family):
    changes, options = FAMILIES[family]
    block = build(small_config(family, **changes)).model.layers[1].mlp
    for buffer in block.buffers():
        buffer.normal_(std=0.1)
    ep, group = moempi.ExpertParallel(EXPERTS), WORLD
    if family == "gpt_oss":
        layer = MoE(ep, H, K, GptOssExpert, router=nn.Linear(H, EXPERTS))
    else:
        shared = copy.deepcopy(getattr(block, "shared_experts", None))
        layer = MoE(ep, H, K, experts=GroupedSwiGLU(ep, H, INNER), shared_expert=shared, **options)
    loaded = layer.load_state_dict(in_our_names(block.state_dict().items()), strict=False)
    assert not loaded.missing_keys

    part, whole = share(TOKENS, group), normal(0, 1, TOKENS, H).float()
    x = whole[0, part].clone().requires_grad_()
    out, wanted = layer(x), block(whole.requires_grad_())
    wanted = wanted[0] if isinstance(wanted, tuple) else wanted
    (group.size * out.square().sum()).backward()
    average_gradients(layer)
    wanted.square().sum().backward()

    assert_close(moempi.all_gather(out.detach()), wanted[0].detach(), 1e-5)
    assert_close(moempi.all_gather(x.grad) / group.size, whole.grad[0], 1e-5)
    gradients = in_our_names((name, it.grad) for name, it in block.named_parameters())
    for name, parameter in layer.named_parameters():
        assert_close(parameter.grad, gradients[name], 1e-5, name)
