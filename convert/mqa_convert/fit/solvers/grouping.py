"""Partition heads into groups of equal size with a low merge cost."""

import torch
from torch import Tensor


def _improve_by_swaps(cost: Tensor, labels: Tensor) -> Tensor:
    """`cost` is [heads, heads], and `labels` [heads] gives each head's group."""
    while True:
        cost_by_group = cost @ torch.nn.functional.one_hot(labels).to(cost)
        move_cost = cost_by_group[:, labels] - cost_by_group.gather(1, labels[:, None])
        swap_cost = (move_cost + move_cost.T - 2 * cost).masked_fill(labels[:, None] == labels, 0)
        first, second = divmod(int(swap_cost.argmin()), len(cost))
        if swap_cost[first, second] > -1e-9:
            return labels
        labels[[first, second]] = labels[[second, first]]


def _assign_greedily(cost: Tensor, group_size: int, first_head: int) -> Tensor:
    """Visit the heads from `first_head`, and group each unassigned one with its nearest unassigned neighbors."""
    labels = torch.full((len(cost),), -1)
    for head in torch.arange(len(cost)).roll(-first_head).tolist():
        if labels[head] < 0:
            distance = cost[head].masked_fill(labels >= 0, torch.inf)
            distance[head] = -torch.inf
            labels[distance.argsort(stable=True)[:group_size]] = labels.max() + 1
    return labels


def partition_heads(cost: Tensor, group_count: int) -> Tensor:
    """Return [groups, members] head indices. `cost` [heads, heads] is symmetric with a zero diagonal."""
    cost, group_size = cost.cpu().double(), len(cost) // group_count
    candidates = [_improve_by_swaps(cost, _assign_greedily(cost, group_size, head)) for head in range(len(cost))]
    best = min(candidates, key=lambda labels: float(cost[labels[:, None] == labels].sum()))
    return best.argsort(stable=True).view(group_count, -1)
