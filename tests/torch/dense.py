"""What the layer computes, in plain torch and in one process."""

import torch


def gate(logits, k, score="softmax", normalize=True, bias=None, scaling=1.0, **groups):
    scores = logits.softmax(-1) if score == "softmax" else logits.sigmoid()
    keys = scores.detach() + (0 if bias is None else bias)
    if groups:
        grouped = keys.unflatten(-1, (groups["num_groups"], -1))
        best = (
            grouped.topk(groups.get("group_top", 2))
            .values.sum(-1)
            .topk(groups["topk_groups"])
            .indices
        )
        barred = torch.ones(grouped.shape[:-1], dtype=torch.bool, device=keys.device)
        keys = grouped.masked_fill(barred.scatter(-1, best, False)[..., None], -torch.inf)
        keys = keys.flatten(-2)
    ids = keys.topk(k).indices
    weights = scores.gather(-1, ids)
    if normalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return ids, weights * scaling, scores


def after_drops(ids, weights, capacity=None, drop="position"):
    kept = ids.clone().view(-1)
    for expert in ids.unique().tolist() if capacity is not None else []:
        slots = (kept == expert).nonzero()[:, 0]
        if drop == "weight":
            slots = slots[weights.reshape(-1)[slots].argsort(descending=True, stable=True)]
        kept[slots[capacity:]] = -1
    return kept.view(ids.shape)


def layer(x, ids, weights, experts):
    """Every expert on every token, times a weight that is mostly zero."""
    return sum(
        (weights * (ids == index)).sum(-1, keepdim=True) * expert(x)
        for index, expert in enumerate(experts)
    )


def balancing_loss(ids, scores):
    experts = scores.shape[-1]
    load = ids.flatten().bincount(minlength=experts).to(scores.dtype) / ids.numel()
    return experts * (load * (scores / scores.sum(-1, keepdim=True)).mean(0)).sum()


def share(count, group):
    """This rank's slice of some tokens. Shares are uneven, and rank 1 gets none."""
    parts = [0 if rank == 1 else rank + 2 for rank in range(group.size)]
    start, stop = (count * sum(parts[: group.rank + n]) // sum(parts) for n in (0, 1))
    return slice(start, stop)


def normal(seed, *shape, device="cpu", dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(device, dtype)


def assert_gradient(tensor, wanted, part=slice(None)):
    """Compare with the gradient of the reference's tensor. None counts as zeros."""
    ours, theirs = (torch.zeros_like(it) if it.grad is None else it.grad for it in (tensor, wanted))
    torch.testing.assert_close(ours, theirs[part], rtol=1e-10, atol=1e-10)
