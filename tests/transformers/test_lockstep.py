"""Ranks draw the same numbers where they must, stop when they like, and raise if they differ."""

import copy

import pytest
import torch
import transformers

from tests.ranks import RANK, SIZE, WORLD
from tests.transformers.models import (
    Saved,
    assert_close,
    build,
    needs,
    small_config,
    step,
    tokens,
    whole,
)

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("torch_world")]

BATCH, FIRST = RANK // 2, RANK - RANK % 2
"""Ranks share a batch in pairs."""
WITH_REPLICAS = [{"tp_size": 2, "tp_plan": {}}, {"tp_size": 2}]
WITH_REPLICAS += [{"dp_replicate_size": 2}] if SIZE > 2 else []
NOISE = {"attention_dropout": 0.3, "router_jitter_noise": 0.3}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = WORLD.bcast(tmp_path_factory.mktemp("shared"))
    return Saved(folder, build(small_config("mixtral", **NOISE)))


@pytest.fixture(scope="module")
def model(saved, torch_world):
    return saved.spread(2, tp_plan={})


@pytest.fixture(scope="module")
def sharded(saved, torch_world):
    return saved.spread()


WAYS = ["plain", "assistant", "static cache"]
WAYS += [pytest.param(it, marks=pytest.mark.long) for it in ("beams", "lookup", "guidance")]


def way_of_decoding(way, device):
    if way == "assistant":
        return {"assistant_model": build(small_config("llama", 1)).eval().to(device)}
    return {
        "plain": {},
        "beams": {"num_beams": 2},
        "static cache": {"cache_implementation": "static", "disable_compile": True},
        "lookup": {"prompt_lookup_num_tokens": 2},
        "guidance": {"guidance_scale": 1.5},
    }[way]


@needs(2)
@pytest.mark.parametrize("way", WAYS)
def test_sampling_gives_one_process_text_for_the_first_ranks_seed(saved, model, way):
    options = {"do_sample": True, "max_new_tokens": 8, "eos_token_id": None}
    alone, prompt = saved.alone().to(model.device), tokens(BATCH).to(model.device)
    texts = []
    for seed in 100, 200:
        ours, theirs = (options | way_of_decoding(way, model.device) for _ in range(2))
        torch.manual_seed(seed + RANK)
        texts.append(model.generate(prompt, **ours).tolist())
        torch.manual_seed(seed + FIRST)
        assert texts[-1] == alone.generate(prompt, **theirs).tolist()
    assert texts[0] != texts[1]


@needs(1)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("end", ["eos_token_id", "max_new_tokens"])
def test_ranks_stop_generating_at_different_times(saved, sharded, way, end):
    alone, prompt = saved.alone().to(sharded.device), tokens(RANK).to(sharded.device)

    def generate(model, **options):
        options = {"max_new_tokens": 8, "eos_token_id": None, "pad_token_id": 0} | options
        return model.generate(prompt, **options, **way_of_decoding(way, model.device))[0].tolist()

    second = generate(alone)[prompt.shape[1] + 1]
    early = {} if RANK else {end: second if end == "eos_token_id" else 2}
    assert generate(sharded, **early) == generate(alone, **early)


@needs(4)
def test_pairs_stop_generating_at_different_times(saved, model):
    options = {"max_new_tokens": 2 + 3 * BATCH, "eos_token_id": None}
    found = model.generate(tokens(BATCH).to(model.device), **options)
    assert found.tolist() == saved.alone().generate(tokens(BATCH), **options).tolist()


@needs(2)
def test_ranks_that_share_a_batch_must_stop_together(model):
    with pytest.raises(ValueError, match=r"rank 1 and rank 0 .* did not stop generating together"):
        model.generate(tokens(0).to(model.device), max_new_tokens=2 + (RANK == 1))


@needs(2)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_dropout_and_jitter_are_one_process(saved, checkpointing):
    spread = saved.spread(2, tp_plan={}).train()
    alone = saved.alone().train().to(spread.device)
    if checkpointing:
        spread.activation_checkpointing_enable({"use_reentrant": False})
    torch.manual_seed(RANK)
    (logits,), gradients = step(spread, [BATCH])
    for batch in range(SIZE // 2):
        torch.manual_seed(2 * batch)
        (wanted_logits,), summed = step(alone, [batch])
        if batch == BATCH:
            assert_close(logits, wanted_logits, 1e-4)
    for name, total in summed.items():
        assert_close(gradients[name], total / (SIZE // 2), 1e-4, name)


@needs(2)
@pytest.mark.parametrize("layout", WITH_REPLICAS, ids=str)
def test_weights_that_the_checkpoint_lacks_are_the_first_ranks(saved, layout):
    ep_size = SIZE // layout.get("dp_replicate_size", 1)
    torch.manual_seed(RANK)
    config = transformers.DistributedConfig(
        **layout, fsdp_size=SIZE // 2, ep_size=ep_size, ep_implementation="moempi"
    )
    kind = transformers.AutoModelForSequenceClassification
    classifier = kind.from_pretrained(saved.folder, distributed_config=config)
    alone = kind.from_pretrained(saved.folder)
    alone.score.weight.data = WORLD.bcast(whole(classifier.score.weight))
    with torch.no_grad():
        found = classifier(tokens(0).to(classifier.device)).logits.cpu()
        assert_close(found, alone(tokens(0)).logits, 1e-4)


@needs(2)
def test_embeddings_that_are_added_later_are_the_first_ranks(saved):
    model, alone, ids = saved.spread(SIZE, tp_plan={}), saved.alone(), tokens(0) + 8
    model(tokens(0).to(model.device))
    for it, seed in (alone.to(model.device), 0), (model, RANK):
        torch.manual_seed(seed)
        it.resize_token_embeddings(72, mean_resizing=False)
    assert_close(model(ids.to(model.device)).logits, alone(ids.to(model.device)).logits.data, 1e-4)


@needs(2)
@torch.no_grad()
def test_a_weight_that_is_written_to_later_is_the_first_ranks_or_raises(saved):
    model, alone = saved.spread(SIZE, tp_plan={}), saved.alone()
    ids = tokens(0).to(model.device)
    model(ids)
    alone.model.norm.weight.fill_(2)
    model.model.norm.weight.fill_(2 + RANK)
    assert_close(model(ids).logits.cpu(), alone(tokens(0)).logits, 1e-4)
    if RANK == 1:
        model.model.norm.weight.zero_()
    with pytest.raises(ValueError, match="rank 1 and rank 0 differ in the model's parameters"):
        model(ids)


@needs(2)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_later_steps_broadcast_no_weights(saved, monkeypatch, mode):
    tp_size = SIZE if mode is torch.inference_mode else 2  # FSDP cannot run in that mode.
    model = saved.spread(tp_size, tp_plan={})
    optimizer = torch.optim.SGD(model.parameters(), foreach=False)
    for number in range(4):
        if number == 2:  # FSDP has by now made the parameters that it gathers into.
            monkeypatch.setattr(
                torch.distributed, "broadcast", lambda *_, **__: pytest.fail("sent")
            )
        with mode():
            logits = model(tokens(RANK // tp_size).to(model.device)).logits
        if logits.requires_grad:
            logits.sum().backward()
            optimizer.step()


@needs(2)
def test_a_parameter_that_one_rank_adds_raises(saved):
    model = saved.spread(SIZE, tp_plan={})
    if RANK == 1:
        model.extra = torch.nn.Linear(2, 2)
    with pytest.raises(ValueError, match="rank 1 and rank 0 differ in the model's parameters"):
        model(tokens(0).to(model.device))


@needs(2)
def test_ranks_in_different_models_raise(saved, model):
    other = saved.spread(2, tp_plan={})
    with pytest.raises(ValueError, match="the model that was loaded as number"):
        (other if RANK == 1 else model)(tokens(0).to(model.device))


@needs(2)
def test_a_copy_is_refused(saved):
    model = saved.spread(SIZE, tp_plan={})  # FSDP refuses by itself.
    with pytest.raises(TypeError, match="would run the original's experts"):
        copy.deepcopy(model)


@needs(2)
def test_a_model_from_a_distributed_checkpoint_is_guarded_too(saved, model, folder):
    model.save_pretrained(folder, distributed_checkpoint=True)
    again = type(model).from_pretrained(folder, distributed_config=model.config.distributed_config)
    with pytest.raises(ValueError, match="rank 1 passed the model other inputs"):
        again(tokens(0).to(again.device) - int(RANK == 1))


def swapped(ids):
    return torch.cat([ids[:, :3], ids[:, 3:5].flip(1), ids[:, 5:]], 1)


@needs(2)
@pytest.mark.parametrize(
    "call",
    [
        lambda model, ids, odd: model(ids - odd * (torch.arange(7) == 6).to(ids)),
        lambda model, ids, odd: model(input_ids=swapped(ids) if odd else ids),
        lambda model, ids, odd: model(ids[:, odd:]),
        lambda model, ids, odd: model(ids, attention_mask=(torch.arange(7) >= odd).to(ids)[None]),
        lambda model, ids, odd: model(ids, labels=ids - odd),
        lambda model, ids, odd: model(
            inputs_embeds=torch.full((1, 3, 32), 1.0 + odd).to(ids.device)
        ),
        lambda model, ids, odd: model.generate(ids - odd, max_new_tokens=2),
    ],
    ids=["last token", "order", "length", "mask", "labels", "embeddings", "generate"],
)
def test_inputs_that_differ_raise_on_every_rank(saved, model, call):
    ids, last = tokens(0).to(model.device), SIZE - 1
    with torch.no_grad():
        with pytest.raises(ValueError, match=f"rank {last} passed .* than rank {last - 1}, but"):
            call(model, ids, int(last == RANK))
        assert_close(model(ids).logits.cpu(), saved.alone()(tokens(0)).logits, 1e-4)


@needs(2)
def test_the_model_within_is_guarded_too(saved):
    model = saved.spread(SIZE, tp_plan={})
    ids = tokens(0).to(model.device)
    model.model(ids)
    with pytest.raises(ValueError, match="rank 1 passed the model other inputs"):
        model.model(ids - int(RANK == 1))


@needs(2)
def test_equal_inputs_may_differ_in_layout_and_in_the_order_of_their_names(model):
    ids = tokens(BATCH).to(model.device).repeat(2, 1)
    given = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if RANK % 2:
        given = {name: it.T.contiguous().T.int() for name, it in reversed(given.items())}
    with torch.no_grad():
        logits = WORLD.allgather(model(**given).logits.tolist())
    assert logits[RANK] == logits[FIRST]


@needs(2)
def test_ranks_with_batches_of_their_own_keep_their_generators(sharded):
    torch.manual_seed(RANK)
    sharded.generate(tokens(RANK).to(sharded.device), max_new_tokens=2)
    assert torch.initial_seed() == RANK
