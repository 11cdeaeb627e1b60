"""Training one decoder on projected features."""

import copy
import math
import threading
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from tbrnet.decode.data.projection import CentredProjection
from tbrnet.decode.models.catalog import Factory, build
from tbrnet.decode.models.lstm import Decoder
from tbrnet.decode.models.probe import quality
from tbrnet.decode.models.tutor import Tutor
from tbrnet.decode.preparation import ProjectedSplit
from tbrnet.decode.settings import SMALL_SET, DecoderTraining
from tbrnet.features.runs.run import Arrays, Trial
from tbrnet.features.runtime.errors import UserError
from tbrnet.features.runtime.progress import progress
from tbrnet.features.runtime.schedule import History, cosine_factor, paper_factor

LABEL_SMOOTHING = 0.1
WEIGHT_DECAY = 0.05
JITTER = 1.5  # how many segments a resampled one may lie from its place
EVALUATION_BATCH = 256

seeding = threading.RLock()  # of the one global random stream


@dataclass(frozen=True)
class Job:
    """One trial. `settings` are resolved."""

    settings: DecoderTraining
    seed: int
    classes: int
    device: str
    factory: Factory | None = None


def train_trial(
    job: Job, first: ProjectedSplit, second: ProjectedSplit | None
) -> tuple[Trial, Arrays]:
    """Train and validate on `first`. Then, if given, train as long on `second`, and keep that."""
    is_users = job.factory is not None  # it may draw from the global stream all through training
    with seeding if is_users else nullcontext(), torch.random.fork_rng([], enabled=is_users):
        network, history = fit(job, first)
        validated = evaluate(network, first.held_out.features[:, 0], job.classes, job.device)[0]
        if second is not None:
            as_long = replace(job, settings=replace(job.settings, epochs=history.epochs))
            network, _ = fit(as_long, second)
    logits, attention = evaluate(network, (second or first).test, job.classes, job.device)
    trial = Trial.after_epochs(
        history.best_epochs,
        history.curves,
        logits.softmax(dim=1).numpy(),
        None if attention is None else attention.numpy(),
    )
    epochs = history.best_epochs if second is None else history.epochs
    trial = replace(trial, val_scores=validated.softmax(dim=1).numpy(), chosen={"epochs": epochs})
    return trial, {name: x.cpu().numpy() for name, x in network.state_dict().items()}


def fit(job: Job, data: ProjectedSplit) -> tuple[nn.Module, History]:
    train, val = data.train, data.held_out
    settings, count = job.settings, len(train.labels)
    assert settings.epochs and settings.batch_size and settings.learning_rate
    with seeding, torch.random.fork_rng([], enabled=job.factory is None):
        torch.manual_seed(job.seed)
        width = train.features.shape[-1]
        network = build(settings, width, job.classes, job.factory)
    network.to(job.device)
    is_paper, rate = settings.preset == "paper", settings.learning_rate
    optimiser: torch.optim.Optimizer = (
        torch.optim.SGD(network.parameters(), rate, momentum=0.9)
        if is_paper
        else torch.optim.AdamW(network.parameters(), rate, weight_decay=WEIGHT_DECAY, fused=True)
    )
    random, history, best = torch.Generator().manual_seed(job.seed), History(), None
    tutor = None
    if isinstance(data.projection, CentredProjection) and not is_paper:
        tutor = Tutor.fit(train.features[:, 0], train.labels, job.classes)
    batches = math.ceil(count / settings.batch_size)
    epochs, schedule = range(settings.epochs), paper_factor if is_paper else cosine_factor
    for epoch in progress(epochs, settings.decoder, is_shown=count > SMALL_SET):
        network.train()
        total = torch.zeros((), device=job.device)
        order = torch.randperm(count, generator=random).tensor_split(batches)
        for step, videos in enumerate(order, start=epoch * batches):
            optimiser.param_groups[0]["lr"] = rate * schedule(step, settings.epochs * batches)
            x = _draw(train.features, videos, 0.0 if is_paper else JITTER, random)
            x, targets = tutor.mixed(x, videos, random) if tutor else (x, train.labels[videos])
            loss = nn.functional.cross_entropy(
                _checked(network(x.to(job.device)), len(x), job.classes),
                targets.to(job.device),
                label_smoothing=0.0 if is_paper or tutor else LABEL_SMOOTHING,
            )
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            total += loss.detach() / batches
        history.add(train_loss=float(total))
        if len(val.labels):
            logits = evaluate(network, val.features[:, 0], job.classes, job.device)[0]
            top1, val_loss = quality(logits, val.labels)
            history.add(val_top1=top1, val_loss=val_loss)
        if not all(math.isfinite(curve[-1]) for curve in history.curves.values()):
            raise UserError(
                f"{settings.decoder}'s loss became NaN in epoch {epoch + 1}. "
                f"Lower --learning-rate, which is {rate:g}."
            )
        if len(val.labels) and history.best_epochs == history.epochs:
            best = copy.deepcopy(network.state_dict())
        if history.has_stalled(settings.patience or 0):
            break
    if best is not None:
        network.load_state_dict(best)
    return network, history


def _draw(features: Tensor, videos: Tensor, jitter: float, random: torch.Generator) -> Tensor:
    """Take a view of each video, and resample its segments without changing their order."""
    _, views, segments, _ = features.shape
    view = torch.randint(views, (len(videos), 1), generator=random)
    shifts = (2 * torch.rand(len(videos), segments, generator=random) - 1) * jitter * segments / 12
    places = (torch.arange(segments) + shifts).round().clamp(0, segments - 1).long().sort().values
    return features[videos[:, None], view, places]


def _checked(logits: object, videos: int, classes: int) -> Tensor:
    if not isinstance(logits, Tensor) or logits.shape != (videos, classes):
        found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise UserError(f"A decoder must return logits of ({videos}, {classes}), not {found}.")
    return logits


@torch.no_grad()
def evaluate(
    network: nn.Module, features: Tensor, classes: int, device: str = "cpu"
) -> tuple[Tensor, Tensor | None]:
    """Return logits and any attention for (video, segment, width)."""
    network.eval()
    logits, attention = [torch.empty(0, classes)], []
    for start in range(0, len(features), EVALUATION_BATCH):
        x = features[start : start + EVALUATION_BATCH].to(device)
        out, weights = network.explain(x) if isinstance(network, Decoder) else (network(x), None)
        logits.append(out.cpu())
        if weights is not None:
            attention.append(weights.cpu())
    return torch.cat(logits), torch.cat(attention) if attention else None
