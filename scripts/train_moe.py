"""Train a small Mixture-of-Experts language model, with its experts spread over the ranks.

    mpiexec -n 4 python scripts/train_moe.py

The model predicts the next byte of a text from the last few. Any number of ranks starts from the
same weights and shares out the same batches, so the loss follows the same curve.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from tqdm import tqdm

import moempi
import moempi.torch

CONTEXT = 8
BALANCE = 0.01
"""The weight of the balancing loss."""


class Model(nn.Module):
    def __init__(self, ep: moempi.ExpertParallel, width: int, k: int, fp8: bool) -> None:
        def make_expert(expert: int) -> nn.Module:
            return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

        super().__init__()
        self.embed = nn.Sequential(
            nn.Embedding(256, 16), nn.Flatten(), nn.Linear(16 * CONTEXT, width)
        )
        self.layers = nn.ModuleList(
            moempi.torch.MoE(ep, width, k, make_expert, fp8=fp8) for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """The logits of the next byte, and the layers' balancing loss."""
        x = self.embed(windows)
        aux_loss = x.new_zeros(())
        for layer in self.layers:
            x = x + layer(nn.functional.rms_norm(x, x.shape[-1:]))
            aux_loss = aux_loss + layer.aux_loss
        return self.head(x), aux_loss


def train(args: argparse.Namespace, group: moempi.Group) -> Iterator[tuple[float, float]]:
    """Yield each step's cross-entropy over all ranks, and its busiest expert's relative load."""
    text = args.text.read_bytes() if args.text else "".join(topics.values()).encode()
    if len(text) <= CONTEXT:
        raise SystemExit(f"{args.text} has {len(text)} bytes; pass more than {CONTEXT}")
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, CONTEXT + 1, 1)

    torch.manual_seed(args.seed)
    ep = moempi.ExpertParallel(args.experts, group)
    model = Model(ep, args.width, args.k, args.fp8).to(args.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    for _ in range(args.steps):
        picks = torch.randint(len(windows), (args.batch,)).tensor_split(group.size)[group.rank]
        batch = windows[picks].to(args.device, torch.int64)
        logits, aux_loss = model(batch[:, :-1])
        # Dividing by the mean batch weighs all tokens alike, even where the ranks' shares differ.
        loss = nn.functional.cross_entropy(logits, batch[:, -1], reduction="sum")
        loss = loss / (args.batch / group.size)

        optimizer.zero_grad()
        (loss + BALANCE * aux_loss).backward()
        moempi.torch.average_gradients(model, group)
        optimizer.step()
        load = ep.load(reset=True)
        yield float(moempi.all_gather(loss.detach(), group).mean()), load.max() / load.mean()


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
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=device)
    return parser.parse_args(words)


def main() -> None:
    args = parse_arguments()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # Otherwise every rank would take all the cores.
    with moempi.Group() as group:
        if args.device == "cuda":
            torch.cuda.set_device(moempi.select_device(group))
        with tqdm(train(args, group), total=args.steps, unit="step", disable=group.rank > 0) as bar:
            for step, (loss, busiest) in enumerate(bar, 1):
                bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
                if group.rank == 0 and (step % 50 == 0 or step in (1, args.steps)):
                    bar.write(f"step {step:4d}  loss {loss:.6f}  busiest expert {busiest:.2f}x")


if __name__ == "__main__":
    main()
