"""Training one network on random windows of annotated stretches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from tbrnet.decode.recordings.networks import WINDOW, build_network
from tbrnet.decode.recordings.sequences import Segments
from tbrnet.decode.recordings.tracks import Tracks
from tbrnet.decode.settings import DecoderTraining
from tbrnet.decode.training import WEIGHT_DECAY, seeding
from tbrnet.features.protocol.recording_plan import Stretch
from tbrnet.features.runtime.errors import UserError
from tbrnet.features.runtime.schedule import cosine_factor

BALANCE = 0.5  # a class weighs one over its time, to this power
STEPS_AN_EPOCH = (4, 40)  # so a short set is seen often enough, and a long one costs no more
WARP = 1.4  # a window is played up to this much faster or slower
# Another recording has another scene, light and subject. These keep a network from relying on them.
OFFSET = 0.3  # the noise that all segments of a window share
MOST_SWAPPED = 0.7  # of a window's mean, for another window's
HIDES_FIRST, HIDES_OTHER = 0.4, 0.13  # the chances that a layer is blank; the first is appearance


@dataclass(frozen=True)
class Examples:
    """Stretches, end to end."""

    features: Tensor  # (segment, column)
    targets: Tensor  # (segment, output)
    bounds: Tensor  # (segment, 2): the first and the last segment of its stretch
    layers: Tensor  # (column,)

    @classmethod
    def of(cls, pairs: Sequence[tuple[Segments, Stretch]], tracks: Tracks, layers: Tensor) -> Self:
        lengths = torch.tensor([len(segments.features) for segments, _ in pairs])
        ends = lengths.cumsum(dim=0)
        return cls(
            torch.cat([segments.features for segments, _ in pairs]),
            torch.cat([segments.targets(stretch, tracks) for segments, stretch in pairs]),
            torch.stack([ends - lengths, ends - 1], dim=1).repeat_interleave(lengths, dim=0),
            layers,
        )

    def draw(self, count: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
        """Return augmented windows of features, and their targets."""
        (x, targets), (others, _) = self._windows(count, random), self._windows(count, random)
        shares = MOST_SWAPPED * torch.rand(count, 1, 1, generator=random)
        x += shares * (others - x).mean(dim=1, keepdim=True)
        if rest := int(self.layers.max()):
            chances = [HIDES_FIRST, *[HIDES_OTHER / rest] * rest, 1 - HIDES_FIRST - HIDES_OTHER]
            hidden = torch.multinomial(torch.tensor(chances), count, True, generator=random)
            x *= self.layers != hidden[:, None, None]
        return x, targets

    def _windows(self, count: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
        """Beyond a stretch's ends the targets are 0."""
        middles = torch.randint(len(self.features), (count, 1), generator=random)
        speeds = WARP ** (2 * torch.rand(count, 1, generator=random) - 1)
        places = middles + (speeds * (torch.arange(WINDOW) - WINDOW / 2)).round().long()
        first, last = self.bounds[middles[:, 0]].T[..., None]
        # A window that would reach past an end is moved back, as in prediction.
        places -= (places[:, -1:] - last).clamp(min=0)
        places += (first - places[:, :1]).clamp(min=0)
        kept = places.clamp(first, last)
        offsets = OFFSET * torch.randn(count, 1, self.features.shape[1], generator=random)
        return self.features[kept] + offsets, self.targets[kept] * (kept == places)[..., None]


def fit(
    settings: DecoderTraining, seed: int, examples: Examples, tracks: Tracks, device: str
) -> nn.Module:
    assert settings.epochs and settings.batch_size and settings.learning_rate
    with seeding, torch.random.fork_rng([]):
        torch.manual_seed(seed)
        network = build_network(settings, examples.features.shape[1], tracks.outputs).to(device)
    amounts = examples.targets.sum(dim=0)
    weights = amounts.clamp(min=1) ** -BALANCE
    weights = (weights * amounts.sum() / (weights @ amounts)).to(device)
    fewest, most = STEPS_AN_EPOCH
    each = math.ceil(len(examples.features) / WINDOW / settings.batch_size)
    steps, rate = settings.epochs * min(max(each, fewest), most), settings.learning_rate
    optimiser = torch.optim.AdamW(network.parameters(), rate, weight_decay=WEIGHT_DECAY, fused=True)
    random = torch.Generator().manual_seed(seed)
    for step in range(steps):
        optimiser.param_groups[0]["lr"] = rate * cosine_factor(step, steps)
        x, targets = (own.to(device) for own in examples.draw(settings.batch_size, random))
        logs = tracks.log_softmax(network(x))
        loss = -(weights * targets * logs).sum() / targets.sum()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    if not loss.isfinite():
        raise UserError(
            f"{settings.decoder}'s loss became NaN. Lower --learning-rate, which is {rate:g}."
        )
    return network.cpu().eval()
