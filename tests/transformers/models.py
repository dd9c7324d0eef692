"""Small random models of any family, and what one unmodified process makes of them."""

import dataclasses
import functools
import importlib

import torch
import transformers
from torch.distributed.tensor import DTensor
from transformers import DistributedConfig

import moempi.transformers  # noqa: F401
from tests.ranks import RANK, SIZE, WORLD

transformers.logging.disable_progress_bar()

VOCABULARY, EXPERTS = 64, 12
_SMALL = {
    EXPERTS: "num_experts num_local_experts n_routed_experts moe_num_experts",
    VOCABULARY: "vocab_size unpadded_vocab_size vocab_size_per_layer_input ngram_vocab_size_base",
    32: """hidden_size mamba_chunk_size chunk_size ple_embed_dim rel_extent""",
    16: """intermediate_size moe_intermediate_size shared_expert_intermediate_size kv_lora_rank
        shared_intermediate_size shared_experts_intermediate_size dense_intermediate_size
        first_dense_intermediate_size mlp_only_intermediate_size ffn_hidden_size q_lora_rank
        expert_ffn_hidden_size moe_hidden_size moe_shared_expert_intermediate_size o_lora_rank
        share_expert_dim router_hidden_size hidden_size_per_layer_input index_head_dim hc_lowrank
        mamba_d_head mamba_head_dim indexer_head_dim gated_norm_rank""",
    8: """head_dim swa_head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim linear_head_dim
        linear_key_head_dim linear_value_head_dim mamba_d_state ssm_state_size rotary_dim""",
    4: """num_attention_heads num_key_value_heads swa_num_attention_heads swa_num_key_value_heads
        num_sliding_attention_heads linear_num_heads linear_num_key_heads linear_num_value_heads
        index_n_heads index_num_heads mamba_n_heads mamba_num_heads mamba_dt_rank
        zero_expert_num""",
    3: "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts",
    2: "n_group num_expert_group n_groups o_groups",
    1: "topk_group first_k_dense_replace bos_token_id eos_token_id",
    0: "pad_token_id",
    0.2: "initializer_range",
}
_SIZES = {name: size for size, names in _SMALL.items() for name in names.split()}


def needs(ranks):
    """A test for several ranks, whose number is a multiple of this and divides the experts."""

    def decorate(test):
        test.__test__ = SIZE > 1 and EXPERTS % SIZE == 0 and SIZE % ranks == 0
        return test

    return decorate


def small_config(family, layers=2, **changes):
    kind = transformers.CONFIG_MAPPING[family]
    sizes = _SIZES | {"num_hidden_layers": layers, "num_layers": layers}
    names = {field.name for field in dataclasses.fields(kind)}
    return kind(**{name: size for name, size in sizes.items() if name in names} | changes)


def model_class(config):
    """The language model for a config, or else the bare model."""
    kind = type(config)
    if kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[kind]
    module = importlib.import_module(kind.__module__.replace(".configuration_", ".modeling_"))
    classes = [it for it in vars(module).values() if getattr(it, "config_class", None) is kind]
    return next(it for it in classes if "PreTrained" not in it.__name__)


def build(config):
    torch.manual_seed(0)
    model = model_class(config)._from_config(config)
    for parameter in model.parameters():
        if not parameter.any():  # Biases, and some routers.
            torch.nn.init.normal_(parameter, std=0.2)
    return model


class Saved:
    """A model on disk. All ranks make it together."""

    def __init__(self, folder, model, **options):
        self.folder = folder / "model"
        self._load = functools.partial(type(model).from_pretrained, self.folder)
        model.save_pretrained(self.folder, **options)
        WORLD.barrier()

    def alone(self, **options):
        return self._load(**{"experts_implementation": "eager"} | options)

    def spread(self, tp_size=1, ep_size=SIZE, implementation="moempi", tp_plan=None, **options):
        config = DistributedConfig(
            tp_size=tp_size,
            tp_plan=tp_plan,
            fsdp_size=SIZE // tp_size,
            ep_size=ep_size,
            ep_implementation=implementation,
        )
        return self._load(distributed_config=config, **options)


def tokens(number):
    """Batch ``number``. They differ in length, and none divides among tensor-parallel ranks."""
    generator = torch.Generator().manual_seed(number)
    return torch.randint(2, VOCABULARY, (1, 7 + 2 * number), generator=generator)


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def step(model, numbers):
    """Each batch's logits, and the gradients of the mean of their losses."""
    outputs = []
    for number in numbers:
        out = model(tokens(number).to(model.device), use_cache=False)[0]
        out.float().logsumexp(-1).mean().div(len(numbers)).backward()
        outputs.append(whole(out))
    named = model.named_parameters()
    return outputs, {name: whole(it.grad) for name, it in named if it.grad is not None}


def assert_close(found, wanted, tolerance, name=""):
    """Within a fraction of the largest value."""
    atol = tolerance * float(wanted.abs().max()) + 1e-7
    torch.testing.assert_close(found, wanted, rtol=0, atol=atol, msg=lambda it: f"{name}: {it}")


def assert_same_step(spread, alone, tp_size=1, tolerance=1e-4):
    mine = RANK // tp_size
    (logits,), gradients = step(spread, [mine])
    wanted_logits, wanted = step(alone, range(SIZE // tp_size))
    assert_close(logits, wanted_logits[mine], tolerance, "logits")
    assert any("experts" in name and it.any() for name, it in wanted.items())
    for name in sorted(wanted):
        assert_close(gradients.pop(name), wanted[name], tolerance, name)
    assert not any(it.any() for it in gradients.values())
