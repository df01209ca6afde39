"""Losses on logits, which differ in how many copies of those they hold at once."""

import torch
from torch.nn import functional


def smoothed(logits, labels):
    """As transformers' trainer smooths labels."""
    surprise = -functional.log_softmax(logits, dim=-1)
    return 0.9 * surprise.gather(-1, labels[:, None]).mean() + 0.1 * surprise.mean()


LOSSES = {
    "squares": lambda logits, _: logits.square().mean(),
    "cross entropy": lambda logits, labels: functional.cross_entropy(logits.float(), labels),
    "shifted": lambda logits, labels: functional.cross_entropy(logits[:-1].float().clone(), labels[1:]),
    "capped": lambda logits, labels: functional.cross_entropy(30 * torch.tanh(logits / 30), labels),
    "smoothed": smoothed,
    "log-sum-exp": lambda logits, labels: (logits.logsumexp(-1) - logits.gather(-1, labels[:, None])).mean(),
}
