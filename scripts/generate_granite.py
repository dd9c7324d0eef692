"""Generate text with Granite MoE, its experts spread over the ranks.

mpiexec -n 4 python scripts/generate_granite.py [--check] [PROMPT ...]
"""

import argparse
import math
import os
import time
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, DistributedConfig

import moempi.torch
import moempi.transformers

PROMPTS = [
    "Explain in two sentences what a mixture of experts is.",
    "Write a haiku about clusters.",
]

parser = argparse.ArgumentParser(description="Generate text with Granite MoE, on several ranks.")
parser.add_argument("prompts", nargs="*", default=PROMPTS)
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
parser.add_argument("--max-new-tokens", type=int, default=48)
parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")
parser.add_argument("--ep-implementation", default="moempi", help="or all_to_all, to compare")
parser.add_argument("--check", action="store_true", help="compare with one unmodified process")
args = parser.parse_args()
if args.check and args.dtype != "float32":
    parser.error("--check needs float32, since coarser rounding can change a greedy choice")
if args.device == "cpu":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # transformers takes a GPU if it sees one.

group = moempi.torch.init_process_group()
device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
chats = [[{"role": "user", "content": prompt}] for prompt in args.prompts]
batch = tokenizer.apply_chat_template(
    chats, add_generation_prompt=True, padding=True, return_tensors="pt"
).to(device)


def generate(config: DistributedConfig | None) -> tuple[torch.Tensor, torch.Tensor, float]:
    """The greedy tokens, their logits, and the seconds that they took."""
    model: Any = AutoModelForCausalLM.from_pretrained(
        args.model, dtype=args.dtype, distributed_config=config
    ).to(device)
    options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    model.generate(**batch, **options, max_new_tokens=2)  # Warms the kernels up.
    start = time.perf_counter()
    out = model.generate(**batch, **options, max_new_tokens=args.max_new_tokens)
    return out.sequences[:, -len(out.logits) :], torch.cat(out.logits), time.perf_counter() - start


# The ranks share one batch, and each holds the dense weights and its own experts.
size = math.gcd(group.size, AutoConfig.from_pretrained(args.model).num_local_experts)
layout = {"tp_size": size, "tp_plan": {}, "ep_size": size, "fsdp_size": group.size // size}
tokens, logits, seconds = generate(
    DistributedConfig(**layout, ep_implementation=args.ep_implementation)
)
if group.rank == 0:
    answers = tokenizer.batch_decode(tokens, skip_special_tokens=True)
    for prompt, answer in zip(args.prompts, answers, strict=True):
        print(f"> {prompt}\n{answer}\n")
    print(f"{args.ep_implementation}: {tokens.shape[1] / seconds:.2f} steps a second")
if group.rank == 0 and args.check:
    wanted_tokens, wanted, seconds = generate(None)
    torch.testing.assert_close(tokens, wanted_tokens, msg="the tokens differ from one process's")
    torch.testing.assert_close(logits, wanted, rtol=0, atol=1e-4 * float(wanted.abs().max()))
    print(f"one process: {tokens.shape[1] / seconds:.2f} steps a second")
    print(
        f"All tokens are equal, and logits differ by {(logits - wanted).abs().max():.2g} at most."
    )
torch.distributed.barrier()
