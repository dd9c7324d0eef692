"""Generate text with Granite MoE, its experts spread over the ranks and a prompt on each.

    mpiexec -n 4 python scripts/generate_granite.py [--check] [PROMPT ...]

A rank reads only its own experts' weights. --check then runs unmodified transformers in one
process, compares tokens and logits, and exits with 1 if they differ.
"""

import argparse
import contextlib
import ctypes
import gc
import multiprocessing
import os
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import Tensor, nn

import moempi
import moempi.torch

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPTS = [
    "Explain in two sentences what a mixture-of-experts model is.",
    "What is the capital of Australia?",
    "Write a Python function that checks whether a number is prime.",
    "Translate into French: The cluster has four nodes, and each of them has eight GPUs.",
]
TOLERANCE = 1e-4
"""How far float32 logits may differ, as a fraction of the largest."""


class Run(NamedTuple):
    """What one process did."""

    tokens: list[list[int]]
    logits: list[Any]
    """``[new tokens, vocabulary]`` for each prompt, if they are to be checked."""
    seconds: float
    weight_bytes: int
    peak_bytes: int
    threads: int


class Expert(nn.Module):
    def __init__(self, gate_up: Tensor, down: Tensor, activation: str) -> None:
        super().__init__()
        self.gate_up, self.down = nn.Parameter(gate_up), nn.Parameter(down)
        self.activation = transformers.activations.ACT2FN[activation]

    def forward(self, x: Tensor) -> Tensor:
        gate, up = nn.functional.linear(x, self.gate_up).chunk(2, dim=-1)
        return nn.functional.linear(self.activation(gate) * up, self.down)


class GraniteWithoutExperts(transformers.GraniteMoeForCausalLM):  # type: ignore[misc]
    """``from_pretrained`` reads no weights for the blocks that are missing here."""

    _keys_to_ignore_on_load_unexpected = (r"block_sparse_moe\.",)

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        for layer in self.model.layers:
            layer.block_sparse_moe = nn.Identity()


def load_spread(args: argparse.Namespace, group: moempi.Group) -> Any:
    """The model, with a ``MoE`` of this rank's experts in each layer."""
    dtype = getattr(torch, args.dtype)
    model = GraniteWithoutExperts.from_pretrained(args.model, dtype=dtype)
    config, folder = model.config, Path(args.model)
    if not folder.is_dir():
        folder = Path(snapshot_download(args.model, allow_patterns="*.safetensors"))
    files: dict[str, Path] = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            files |= dict.fromkeys(file.keys(), path)

    def read(layer: int, name: str, part: int | slice) -> Tensor:
        key = f"model.layers.{layer}.block_sparse_moe.{name}.weight"
        with safe_open(files[key], "pt") as file:  # Closing it unmaps the pages that were read.
            weight: Tensor = file.get_slice(key)[part].to(dtype, copy=True)
        return weight

    def make_block(layer: int) -> nn.Module:
        def make_expert(expert: int) -> nn.Module:
            gate_up, down = (read(layer, it, expert) for it in ("input_linear", "output_linear"))
            return Expert(gate_up, down, config.hidden_act)

        block = moempi.torch.MoE(ep, config.hidden_size, config.num_experts_per_tok, make_expert)
        block.router.weight = nn.Parameter(read(layer, "router.layer", slice(None)))
        return block

    ep = moempi.ExpertParallel(config.num_local_experts, group)
    for index, layer in enumerate(model.model.layers):
        layer.block_sparse_moe = make_block(index)
    return model.to(args.device).eval()


def greedy(model: Any, prompts: list[list[int]], limit: int, logits: bool = False) -> Any:
    """``generate``'s result for one batch of prompts, padded on the left."""
    longest = max(map(len, prompts))
    ids = [[0] * (longest - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return model.generate(
        torch.tensor(ids, device=model.device),
        attention_mask=torch.tensor(mask, device=model.device),
        max_new_tokens=limit,
        do_sample=False,
        return_dict_in_generate=True,
        output_logits=logits,
    )


@torch.inference_mode()
def generate(
    model: Any,
    prompts: list[list[int]],
    args: argparse.Namespace,
    together: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
) -> Run:
    """Answer the prompts one after another, once a short answer has warmed everything up."""
    with together():
        greedy(model, [[0, 0]], 2)
    start = time.perf_counter()
    with together():
        results = [greedy(model, [prompt], args.max_new_tokens, args.check) for prompt in prompts]
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    return Run(
        [
            it.sequences[0, len(prompt) :].tolist()
            for it, prompt in zip(results, prompts, strict=True)
        ],
        [torch.cat(it.logits).float().cpu().numpy() for it in results if args.check],
        seconds,
        sum(parameter.nbytes for parameter in model.parameters()),
        torch.cuda.max_memory_allocated() if args.device == "cuda" else peak,
        torch.get_num_threads(),
    )


def run_reference(args: argparse.Namespace, prompts: list[list[int]]) -> tuple[Run, Run]:
    """Unmodified transformers: one prompt at a time, and then timed on all in one batch."""
    dtype = getattr(torch, args.dtype)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    run = generate(model.to(args.device), prompts, args)
    start = time.perf_counter()
    with torch.inference_mode():
        greedy(model, prompts, args.max_new_tokens)
    return run, run._replace(seconds=time.perf_counter() - start, logits=[])


def agree(runs: list[Run], reference: Run) -> bool:
    """Compare the ranks' answers, which are dealt out in turn, with the reference's."""
    same, error, largest = True, 0.0, 0.0
    for index, (tokens, logits) in enumerate(zip(reference.tokens, reference.logits, strict=True)):
        turn, rank = divmod(index, len(runs))
        if runs[rank].tokens[turn] != tokens:
            print(f"prompt {index}: the tokens DIFFER from transformers'")
            same = False
            continue
        error = np.maximum(error, abs(runs[rank].logits[turn] - logits).max())
        largest = max(largest, abs(logits).max())
    if same:
        print(f"All {sum(map(len, reference.tokens))} tokens equal transformers'.")
    print(f"Logits of equal answers differ by at most {error:.2g}; the largest is {largest:.3g}.")
    return same and bool(error <= TOLERANCE * largest)


def print_costs(table: dict[str, list[Run]]) -> None:
    print(f"\n{'':32}{'tokens/s':>9}{'threads':>9}{'GB of weights':>15}{'peak GB':>9}")
    for name, runs in table.items():
        tokens = sum(len(answer) for run in runs for answer in run.tokens)
        speed = tokens / max(run.seconds for run in runs)
        weights = max(run.weight_bytes for run in runs) / 1e9
        peak = max(run.peak_bytes for run in runs) / 1e9
        threads = sum(run.threads for run in runs)
        print(f"{name:32}{speed:9.2f}{threads:9d}{weights:15.2f}{peak:9.2f}")
    print("Tokens and threads are totals. Memory is that of the largest process.")


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("prompts", nargs="*", help="dealt to the ranks in turn (default: one each)")
    parser.add_argument("--model", default=MODEL, help="a Granite MoE model's name or folder")
    parser.add_argument("--max-new-tokens", type=int, default=48)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=device)
    parser.add_argument("--check", action="store_true", help="compare with unmodified transformers")
    args = parser.parse_args(words)
    if args.check and args.dtype != "float32":
        parser.error("--check needs float32, since coarser rounding can change a greedy choice")
    return args


def set_up(sharers: int) -> None:
    """Quieten transformers, and take this process's share of the node's cores."""
    transformers.logging.disable_progress_bar()
    if "OMP_NUM_THREADS" not in os.environ:
        cores = os.cpu_count() or 1
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
        torch.set_num_threads(max(1, min(allowed, cores // sharers)))


def free_memory() -> None:
    """Make room for the reference. Left alone, glibc would keep the experts' small blocks."""
    gc.collect()
    torch.cuda.empty_cache()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def report(args: argparse.Namespace, prompts: list[list[int]], runs: list[Run]) -> bool:
    """Print the costs, and with ``--check`` return whether the reference agrees."""
    table, passed = {f"moempi, {len(runs)} ranks": runs}, True
    if args.check:
        # A new process has a peak memory of its own, and all the cores.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), set_up, (1,)) as pool:
            alone, batched = pool.submit(run_reference, args, prompts).result()
        passed = agree(runs, alone)
        table |= {"transformers, prompt by prompt": [alone], "transformers, one batch": [batched]}
    print_costs(table)
    return passed


def main() -> int:
    from mpi4py import MPI  # Not at the top, where the reference's process would start MPI too.

    args, world = parse_arguments(), MPI.COMM_WORLD
    set_up(world.Split_type(MPI.COMM_TYPE_SHARED).Get_size())
    with moempi.Group(timeout=3600) as group:  # Some ranks may have to download the model.
        if args.device == "cuda":
            torch.cuda.set_device(moempi.select_device(group))
        texts = args.prompts or [PROMPTS[rank % len(PROMPTS)] for rank in range(group.size)]
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            args.model, clean_up_tokenization_spaces=False
        )
        chats = [[{"role": "user", "content": text}] for text in texts]
        prompts = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, return_dict=False
        )
        model = load_spread(args, group)
        run = generate(
            model, prompts[group.rank :: group.size], args, lambda: moempi.torch.join(model)
        )
    model = None
    free_memory()

    passed, runs = True, world.gather(run)
    if runs is not None:
        for index, text in enumerate(texts):
            turn, rank = divmod(index, len(runs))
            answer = tokenizer.decode(runs[rank].tokens[turn], skip_special_tokens=True)
            print(f"[rank {rank}] {text}\n{answer}\n", flush=True)
        passed = report(args, prompts, runs)
    # A rank that waited inside MPI would spin, and take a core from the reference.
    finished = world.Ibarrier()
    while not finished.Test():
        time.sleep(0.1)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
