"""``topk_gate`` chooses and weighs as the routers of real models do, in transformers' own code."""

import importlib

import numpy as np
import pytest

import moempi
from tests.backends import missing

QWEN2 = {"num_experts": 60, "num_experts_per_tok": 4}
QWEN3 = {"num_experts": 128, "num_experts_per_tok": 8}
DEEPSEEK = {"n_routed_experts": 256, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4}
GROUPED = {"score": "sigmoid", "num_groups": 8, "topk_groups": 4}

MODELS = [
    ("mixtral", "MixtralTopKRouter", {"num_local_experts": 8, "num_experts_per_tok": 2}, {}),
    ("granitemoe", "GraniteMoeTopKRouter", {"num_local_experts": 32, "num_experts_per_tok": 8}, {}),
    ("qwen2_moe", "Qwen2MoeTopKRouter", QWEN2 | {"norm_topk_prob": False}, {"normalize": False}),
    ("qwen3_moe", "Qwen3MoeTopKRouter", QWEN3 | {"norm_topk_prob": True}, {}),
    (
        "deepseek_v3",
        "DeepseekV3TopkRouter",
        DEEPSEEK | {"norm_topk_prob": True, "routed_scaling_factor": 2.5},
        GROUPED | {"scaling": 2.5},
    ),
    (
        "deepseek_v3",
        "DeepseekV3TopkRouter",
        DEEPSEEK | {"norm_topk_prob": False, "routed_scaling_factor": 1.0},
        GROUPED | {"normalize": False},
    ),
]


@pytest.mark.parametrize(("model", "name", "config", "options"), MODELS, ids=[m[0] for m in MODELS])
def test_agrees_with_the_models_router(backend, model, name, config, options):
    try:
        import torch
        import transformers
    except ImportError:
        missing("the models' routers need torch and transformers")
    source = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    router = getattr(source, name)(transformers.AutoConfig.for_model(model, **config))
    random = torch.Generator().manual_seed(0)
    with torch.no_grad():
        hidden = router.weight.shape[1]
        router.weight.normal_(0, 2 / hidden**0.5, generator=random)
        if model == "deepseek_v3":
            bias = router.e_score_correction_bias.normal_(0, 0.1, generator=random)
            options = options | {"bias": backend.put(bias.numpy())}
        tokens = torch.randn(200, hidden, generator=random)
        logits, weights, ids = (tensor.numpy() for tensor in router(tokens))
    if logits.dtype.kind == "i":  # Granite's order in transformers 5.17.
        logits, ids = ids, logits

    got = moempi.topk_gate(backend.put(logits), ids.shape[1], **options)
    got_ids, got_weights = map(backend.get, got)
    if model == "deepseek_v3":  # It leaves a token's experts in no order.
        weights = np.take_along_axis(weights, ids.argsort(), 1)
        got_weights = np.take_along_axis(got_weights, got_ids.argsort(), 1)
        ids, got_ids = np.sort(ids), np.sort(got_ids)
    np.testing.assert_array_equal(got_ids, ids)
    np.testing.assert_allclose(got_weights, weights, rtol=2e-6)
