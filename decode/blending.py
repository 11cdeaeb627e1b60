"""A decoder blended with the linear probe: the mean of their logits."""

from dataclasses import replace

import torch
from torch import Tensor

from tbrnet.decode.probe import quality
from tbrnet.features.dataset.folds import Indices
from tbrnet.features.runs.run import Cell


def blended_logits(decoder: Tensor, probe: Tensor) -> Tensor:
    """Both are (video, class) probabilities."""
    smallest = torch.finfo(decoder.dtype).tiny
    return (decoder.clamp(min=smallest).log() + probe.clamp(min=smallest).log()) / 2


def blended_cell(decoder: Cell, probe: Cell, val_labels: Indices) -> Cell:
    """A blend trains nothing, so its results follow from those of its halves."""
    test = blended_logits(torch.tensor(decoder.scores), torch.tensor(probe.scores))
    val = blended_logits(torch.tensor(decoder.val_scores), torch.tensor(probe.val_scores))
    top1, loss = quality(val, torch.from_numpy(val_labels)) if len(val) else (None, None)
    return replace(
        decoder,
        scores=test.softmax(dim=1).numpy(),
        val_scores=val.softmax(dim=1).numpy(),
        val_top1=top1,
        val_loss=loss,
    )
