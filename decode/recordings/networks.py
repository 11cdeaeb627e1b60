"""Decoders that answer for each segment: the rows of TBRNet's Table 4, and a probe."""

import torch
from torch import Tensor, nn

from tbrnet.decode.models.lstm import Decoder, Dropout
from tbrnet.decode.settings import DecoderTraining
from tbrnet.features.runs.run import PROBE

WINDOW = 48  # segments that a network sees at once
REACH = 2  # segments to each side, over which attention and `mean` pool
WINDOWS_AT_ONCE = 64
INPUT_DROPOUT = 0.3


def around(x: Tensor, reach: int) -> Tensor:
    """Average (..., segment, width) over the segments within `reach` of each."""
    padded = nn.functional.pad(x.mT, (reach, reach), mode="replicate")
    return nn.functional.avg_pool1d(padded, 2 * reach + 1, stride=1).mT


class SegmentDecoder(Decoder):
    """The clips' decoder, whose attention pools around each segment and not over all."""

    def forward(self, x: Tensor) -> Tensor:
        """Turn (window, segment, width) into (window, segment, output) logits."""
        if self.reverse:
            x = x.flip(1)
        states = around(x, REACH) if self.context is None else self.context(x)[0]
        if self.attention is not None:
            scores = self.attention.scores(states)
            weights = (scores - scores.amax(dim=1, keepdim=True)).exp() + 1e-12
            states = around(weights * states, REACH) / around(weights, REACH)
        if self.summary is not None:
            states = self.summary(x + self.to_input(self.dropout(states)))[0]
        logits: Tensor = self.classify(self.dropout(states))
        return logits.flip(1) if self.reverse else logits


def build_network(settings: DecoderTraining, width: int, outputs: int) -> nn.Module:
    assert settings.hidden is not None and settings.dropout is not None
    network: nn.Module = nn.Linear(width, outputs)
    if settings.decoder != PROBE:
        name, hidden = settings.decoder, settings.hidden
        network = SegmentDecoder(name, width, outputs, hidden, settings.dropout)
    return nn.Sequential(Dropout(INPUT_DROPOUT), network)


@torch.no_grad()
def logits_over_time(network: nn.Module, x: Tensor) -> Tensor:
    """Turn (segment, width) of any length into (segment, output), by windows that overlap."""
    size = min(WINDOW, len(x))
    starts = torch.tensor([*range(0, len(x) - size, WINDOW // 3), len(x) - size])
    weights = torch.hann_window(size + 2, periodic=False)[1:-1, None]
    sums, counts = torch.empty(0), torch.zeros(len(x), 1)
    for some_starts in starts.split(WINDOWS_AT_ONCE):
        places = some_starts[:, None] + torch.arange(size)
        logits = network(x[places])
        if not len(sums):
            sums = torch.zeros(len(x), logits.shape[-1])
        sums.index_add_(0, places.flatten(), (weights * logits).flatten(0, 1))
        counts.index_add_(0, places.flatten(), weights.repeat(len(places), 1))
    return sums / counts
