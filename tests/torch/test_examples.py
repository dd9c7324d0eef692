"""The two examples, through their own code."""

import importlib
import re

import numpy as np
import pytest
import torch
from mpi4py import MPI

import moempi
from tests.backends import missing
from tests.jobs import ROOT, describe, run_job

SMALL_TRAINING = ["--steps=12", "--batch=101", "--width=16", "--experts=6", "--lr=0.02"]
WORDS = [f"w{number}" for number in range(24)]


def example(name):
    try:
        return importlib.import_module(f"scripts.{name}")
    except ModuleNotFoundError as error:
        return missing(f"{error.name} is not installed")


@pytest.mark.mpi
def test_training_follows_one_ranks_curve_and_repeats_exactly(device, group):
    script = example("train_moe")
    args = script.parse_arguments([*SMALL_TRAINING, "--device", device.type])
    first, second = (np.array(list(script.train(args, group))) for _ in range(2))
    with moempi.Group(MPI.COMM_SELF, abort_on_error=False) as alone:
        wanted = np.array(list(script.train(args, alone)))
    assert first.tobytes() == second.tobytes()
    np.testing.assert_allclose(first, wanted, rtol=1e-4)
    assert first[-1, 0] < 0.75 * first[0, 0]


@pytest.mark.job
@pytest.mark.long
def test_training_from_the_command_line():
    example("train_moe")
    result = run_job(ROOT / "scripts/train_moe.py", 4, *SMALL_TRAINING, "--fp8", timeout=300)
    assert result.returncode == 0, describe(result)
    first, last = map(float, re.findall(r"loss (\S+)", result.stdout))
    assert last < 0.75 * first
    assert "12/12" in result.stderr


@pytest.fixture(scope="module")
def granite():
    return example("generate_granite")


@pytest.fixture(scope="module")
def tiny_model(granite, tmp_path_factory):
    """A folder with a random Granite MoE in several files. A third of its tokens end an answer."""
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp(f"granite-{MPI.COMM_WORLD.rank}")
    config = transformers.GraniteMoeConfig(
        vocab_size=len(WORDS),
        hidden_size=16,
        intermediate_size=8,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_local_experts=6,
        num_experts_per_tok=3,
        initializer_range=0.5,
        tie_word_embeddings=True,
        embedding_multiplier=0.3,
        residual_multiplier=0.7,
        logits_scaling=2.0,
        pad_token_id=0,
        eos_token_id=list(range(0, len(WORDS), 3)),
    )
    torch.manual_seed(0)
    transformers.GraniteMoeForCausalLM(config).save_pretrained(folder, max_shard_size="12KB")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(map(reversed, enumerate(WORDS)))))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{{ messages[0]['content'] }}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.mpi
@pytest.mark.parametrize("count", [1, 7], ids=["idle ranks", "uneven answers"])
def test_granite_gives_transformers_tokens_and_logits(count, granite, tiny_model, device, group):
    words = ["--check", f"--model={tiny_model}", "--max-new-tokens=6", "--device", device.type]
    args = granite.parse_arguments(words)
    prompts = [list(range(1 + index, 2 + 2 * index)) for index in range(count)]
    model = granite.load_spread(args, group)
    mine = slice(group.rank, None, group.size)
    run = granite.generate(model, prompts[mine], args, lambda: moempi.torch.join(model))
    wanted, _ = granite.run_reference(args, prompts)

    assert count == 1 or len({len(answer) for answer in wanted.tokens}) > 2
    assert run.tokens == wanted.tokens[mine]
    for logits, wanted_logits in zip(run.logits, wanted.logits[mine], strict=True):
        np.testing.assert_allclose(logits, wanted_logits, rtol=0, atol=1e-4)
    elsewhere = 6 - len(model.model.layers[0].block_sparse_moe.experts)
    assert wanted.weight_bytes - run.weight_bytes == elsewhere * 2 * (3 * 8 * 16) * 4


def test_the_check_fails_on_other_tokens_or_logits(granite):
    run = granite.Run([[1, 2]], [np.ones((2, 3))], 1.0, 1, 1, 1)
    assert granite.agree([run], run)
    assert not granite.agree([run._replace(tokens=[[1, 3]])], run)
    for wrong in (1.01, np.nan):
        assert not granite.agree([run._replace(logits=[np.full((2, 3), wrong)])], run)


@pytest.mark.job
@pytest.mark.long
def test_granite_from_the_command_line(tiny_model):
    words = ["--check", f"--model={tiny_model}", "--max-new-tokens=6", "w1 w2", "w5", "w7 w8 w4"]
    result = run_job(ROOT / "scripts/generate_granite.py", 2, *words, timeout=300)
    assert result.returncode == 0, describe(result)
    for line in ("[rank 1] w5", "tokens equal transformers'", "transformers, one batch"):
        assert line in result.stdout, describe(result)
