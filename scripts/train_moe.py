"""Train a small Mixture-of-Experts language model, with its experts spread over the ranks.

    mpiexec -n 4 python scripts/train_moe.py --spread 2 --checkpoints saved --plot curves.png

The model predicts the next byte of a text from the last few. Any number of ranks starts from the
same weights and shares out the same batches, and a run resumes on any number.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from tqdm import tqdm

import moempi
import moempi.torch

CONTEXT = 8
BALANCE, Z_LOSS, BIAS_RATE = 0.01, 0.001, 0.001
# The optimizer's settings are saved for each parameter, so they follow an expert to any rank.
FLAT = StateDictOptions(flatten_optimizer_state_dict=True)

Curve = list[tuple[float, float]]
"""Each step's cross-entropy over all ranks, and its busiest expert's load over the mean."""


class Model(nn.Module):
    def __init__(self, ep: moempi.ExpertParallel, width: int, k: int, **options: Any) -> None:
        def layer() -> moempi.torch.MoE:
            experts = moempi.torch.GroupedSwiGLU(ep, width, width)
            bias = torch.zeros(ep.num_experts)
            return moempi.torch.MoE(ep, width, k, experts=experts, bias=bias, **options)

        super().__init__()
        self.embed = nn.Sequential(
            nn.Embedding(256, 16), nn.Flatten(), nn.Linear(16 * CONTEXT, width)
        )
        self.layers: Any = nn.ModuleList([layer(), layer()])
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of the next byte, and the routers' losses."""
        x, losses = self.embed(windows).float(), []
        for layer in self.layers:
            x = x + layer(nn.functional.rms_norm(x, x.shape[-1:]))
            losses.append(BALANCE * layer.aux_loss + Z_LOSS * layer.z_loss)
        return self.head(x).float(), torch.stack(losses).sum()


def state_of(model: Model, optimizer: torch.optim.Optimizer, curve: Curve) -> dict[str, Any]:
    weights, moments = get_state_dict(model, optimizer, options=FLAT)
    return {"model": weights, "optimizer": moments, "curve": curve}


def resume(folder: Path, model: Model, optimizer: torch.optim.Optimizer) -> Curve:
    """Load the newest whole checkpoint, if there is one. A save writes ``.metadata`` last."""
    if not (saves := sorted(folder.glob("step-*/.metadata"))):
        return []
    state_dict_loader.load(state := state_of(model, optimizer, []), checkpoint_id=saves[-1].parent)
    parts = {"model_state_dict": state["model"], "optim_state_dict": state["optimizer"]}
    set_state_dict(model, optimizer, **parts, options=FLAT)
    return list(state["curve"])


def train(args: argparse.Namespace, group: moempi.Group) -> Iterator[Curve]:
    """Yield the curve so far: at the start, and after each step."""
    text = args.text.read_bytes() if args.text else "".join(topics.values()).encode()
    if len(text) <= CONTEXT:
        raise SystemExit(f"{args.text} has {len(text)} bytes; pass more than {CONTEXT}")
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, CONTEXT + 1, 1)

    torch.manual_seed(args.seed)  # On all ranks alike.
    ep = moempi.ExpertParallel(args.experts, group.split(group.rank // (args.spread or group.size)))
    options = {"normalize": args.k > 1, "fp8": args.fp8, "chunks": args.chunks}
    model = Model(ep, args.width, args.k, **options).to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    forward = torch.compile(model, fullgraph=True) if args.compile else model
    curve = resume(args.checkpoints, model, optimizer) if args.checkpoints else []
    yield curve
    for step in range(len(curve) + 1, args.steps + 1):
        generator = torch.Generator().manual_seed(args.seed * 1_000_003 + step)
        picks = torch.randint(len(windows), (args.batch,), generator=generator)
        batch = windows[picks.tensor_split(group.size)[group.rank]].to(args.device, torch.int64)
        with torch.autocast(args.device, torch.bfloat16, enabled=args.autocast):
            logits, router_loss = forward(batch[:, :-1])
        # Dividing by the mean batch weighs all tokens alike, even where the ranks' shares differ.
        loss = nn.functional.cross_entropy(logits, batch[:, -1], reduction="sum")
        loss = loss / (args.batch / group.size)

        optimizer.zero_grad()
        (loss + router_loss).backward()
        moempi.torch.average_gradients(model, group)
        moempi.torch.clip_grad_norm_(model, 1.0, group)
        optimizer.step()
        for layer in model.layers:
            layer.update_bias(BIAS_RATE, group)

        mean, load = moempi.all_gather(loss.detach(), group).mean(), ep.load(reset=True)
        curve.append((float(mean), float(load.max() / max(load.mean(), 1e-9))))
        if args.checkpoints and (step % args.save_every == 0 or step == args.steps):
            folder = args.checkpoints / f"step-{step:09d}"  # Never over the one before.
            state_dict_saver.save(state_of(model, optimizer, curve), checkpoint_id=folder)
        yield curve


def plot(curve: Curve, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 5), layout="constrained")
    names = "cross-entropy (nats a byte)", "busiest expert / mean load"
    for axes, values, name in zip(figure.subplots(2), zip(*curve, strict=True), names, strict=True):
        axes.plot(range(1, len(curve) + 1), values)
        axes.set(xlabel="step", ylabel=name)
    figure.savefig(file)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is too small; pass 1 or more")
    return int(text)


def parse_arguments(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("--text", type=Path, help="a file to learn (default: Python's help topics)")
    parser.add_argument("--steps", type=positive, default=300)
    parser.add_argument("--batch", type=positive, default=1024, help="tokens on all ranks together")
    parser.add_argument("--experts", type=positive, default=8)
    parser.add_argument("-k", type=positive, default=2, help="experts for each token")
    parser.add_argument("--width", type=positive, default=128)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fp8", action="store_true", help="send the tokens as FP8")
    parser.add_argument("--spread", type=positive, help="ranks for each copy of the experts")
    parser.add_argument("--chunks", type=positive, default=1, help="parts that travel in turn")
    parser.add_argument("--autocast", action="store_true", help="compute in bfloat16")
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    parser.add_argument("--checkpoints", type=Path, help="a folder to save to and resume from")
    parser.add_argument("--save-every", type=positive, default=100, metavar="STEPS")
    parser.add_argument("--plot", type=Path, help="a picture of loss and load; needs matplotlib")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=device)
    return parser.parse_args(words)


def main() -> None:
    args, group = parse_arguments(), moempi.torch.init_process_group()
    steps = train(args, group)
    first = len(curve := next(steps))
    for _ in tqdm(steps, initial=first, total=args.steps, unit="step", disable=group.rank > 0):
        step, (loss, busiest) = len(curve), curve[-1]
        if group.rank == 0 and (step % 50 == 0 or step in (first + 1, args.steps)):
            tqdm.write(f"step {step:4d}  loss {loss:.6f}  busiest expert {busiest:.2f}x")
    if args.plot and group.rank == 0:
        plot(curve, args.plot)


if __name__ == "__main__":
    main()
