"""The training loop."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tbrnet.extract.models.base import Layers
from tbrnet.extract.training.checkpoint import Checkpoint
from tbrnet.extract.training.data import ClipCache, Draw, even_draws, load, training_draws
from tbrnet.extract.training.distributed import DistributedContext
from tbrnet.extract.training.learner import TEACHER, Learner, video_scores
from tbrnet.extract.training.teacher import Targets
from tbrnet.features.protocol.plan import Plan, Split
from tbrnet.features.runtime.errors import UserError
from tbrnet.features.runtime.progress import log, progress
from tbrnet.features.runtime.schedule import History, cosine_factor, paper_factor, plateau_factor


class DivergedError(UserError):
    """The loss is no longer a number."""


@dataclass(frozen=True, kw_only=True)
class Data:
    plan: Plan
    split: Split
    cache: ClipCache
    targets: Targets | None = None

    def truth(self, draws: list[Draw], device: torch.device) -> tuple[Tensor, Tensor | None]:
        labels = torch.from_numpy(self.plan.labels[[draw.video for draw in draws]]).to(device)
        if self.targets is None:
            return labels, None
        return labels, torch.stack([self.targets(d.video, d.segment) for d in draws]).to(device)


class Trainer:
    def __init__(
        self, learner: Learner, data: Data, context: DistributedContext, state: Checkpoint
    ) -> None:
        self.learner, self.recipe, self.data, self.context = learner, learner.recipe, data, context
        learner.load_state_dict(state.weights)
        learner.place(context.device)
        self.changing = {name for name, x in learner.named_parameters() if x.requires_grad}
        self.changing |= {name for name, _ in learner.named_buffers()}
        self.state = replace(state, weights={}, optimiser={}, best=state.best or self._changed())
        self.is_cuda = context.device.type == "cuda"
        self.model: nn.Module = learner
        if context.size > 1:
            if self.is_cuda and self.recipe.update_bn_stats:
                nn.SyncBatchNorm.convert_sync_batchnorm(learner)
            self.model = DistributedDataParallel(learner, find_unused_parameters=True)
        self.optimiser = learner.optimiser()
        self.rates = [group["lr"] for group in self.optimiser.param_groups]
        saved: dict[int, dict[str, Tensor]] = {}
        owners = [weights for group in self.optimiser.param_groups for weights in group["params"]]
        for name, tensor in state.optimiser.items():
            index, _, part = name.partition(".")
            # A fused step needs a moment to have its weight's strides.
            laid_out = owners[int(index)] if tensor.ndim else tensor
            saved.setdefault(int(index), {})[part] = torch.empty_like(laid_out).copy_(tensor)
        self.optimiser.load_state_dict(self.optimiser.state_dict() | {"state": saved})
        # Older GPUs have no bfloat16, and float16 needs its loss scaled.
        self.is_scaled = self.is_cuda and not torch.cuda.is_bf16_supported(
            including_emulation=False
        )
        self.scaler = torch.GradScaler(context.device.type, enabled=self.is_scaled)

    def _mixed_precision(self) -> Any:
        half = torch.float16 if self.is_scaled else torch.bfloat16
        return torch.autocast("cuda", half) if self.is_cuda else nullcontext()

    def _changed(self) -> dict[str, Tensor]:
        """Copy the tensors that training changes."""
        weights = self.learner.state_dict()
        return {name: weights[name].to("cpu", copy=True) for name in self.changing}

    def run(self, save: Callable[[Checkpoint], None]) -> None:
        """Train to the end. `state` is at all times that of the last good epoch."""
        recipe = self.recipe
        while (epoch := self.state.history.epochs) < recipe.epochs:
            if self.state.history.has_stalled(recipe.patience):
                break
            with torch.random.fork_rng([self.context.device] if self.is_cuda else []):
                torch.manual_seed(hash((recipe.seed, epoch, self.context.rank)) % 2**63)
                values = {"train_loss": self.train_epoch(epoch)} | self.validate()
            weights = self.learner.state_dict()
            are_finite = all(weights[name].isfinite().all() for name in self.changing)
            self._check(are_finite and all(map(math.isfinite, values.values())), epoch)
            history = History({name: list(c) for name, c in self.state.history.curves.items()})
            history.add(**values)
            best = self._changed() if history.best_epochs == history.epochs else self.state.best
            moments = self.optimiser.state_dict()["state"]
            flat = {f"{i}.{part}": x for i, parts in moments.items() for part, x in parts.items()}
            self.state = replace(self.state, best=best, history=history)
            if self.context.is_main:
                save(replace(self.state, weights=weights, optimiser=flat))
                shown = ", ".join(
                    f"{name} {x:.3g}" for name, x in values.items() if "." not in name
                )
                log.info(f"Epoch {epoch + 1} of {recipe.epochs}: {shown}")

    def _check(self, is_finite: bool, epoch: int) -> None:
        if not all(self.context.gather(is_finite)):
            raise DivergedError(
                f"The loss became NaN in epoch {epoch + 1}: the steps are too large. "
                f"Lower --learning-rate, which is {self.recipe.learning_rate:g}."
            )

    def train_epoch(self, epoch: int) -> float:
        recipe, data, context = self.recipe, self.data, self.context
        batches = training_draws(data.plan, data.cache.sampling.segments, recipe, epoch)
        parts = context.size * recipe.accumulate
        own = range(context.rank, parts, context.size)
        pieces = [[batch[part::parts] for part in own] for batch in batches]
        inputs = load(
            (p for step in pieces for p in step), data.plan.videos, data.cache, context.device
        )
        self.learner.train()
        total = 0.0
        steps = progress(pieces, f"Epoch {epoch + 1}", is_shown=context.is_main)
        for step, own_pieces in enumerate(steps, start=epoch * len(batches)):
            factor = {
                "cosine": cosine_factor(step, recipe.epochs * len(batches)),
                "decay": paper_factor(step, recipe.epochs * len(batches)),
                "plateau": plateau_factor(self.state.history),
            }[recipe.schedule]
            for group, rate in zip(self.optimiser.param_groups, self.rates, strict=True):
                group["lr"] = rate * factor
            total += self.step(
                [(*next(inputs), *data.truth(p, context.device)) for p in own_pieces]
            )
            self._check(math.isfinite(total), epoch)
        return sum(context.gather(total)) / context.size / len(batches)

    def step(self, pieces: list[tuple[Tensor, Tensor, Tensor, Tensor | None]]) -> float:
        """Take one step on this process's pieces of a batch: rgb, flow, labels and targets."""
        total = 0.0
        for number, (rgb, flow, labels, targets) in enumerate(pieces, start=1):
            model = self.model
            waits = isinstance(model, DistributedDataParallel) and number < len(pieces)
            with model.no_sync() if waits else nullcontext():  # type: ignore[operator]
                with self._mixed_precision():
                    outputs = model(rgb, flow)
                losses = torch.stack(list(self.learner.losses(outputs, labels, targets).values()))
                loss = losses.sum() * self.context.size / self.recipe.batch_size
                self.scaler.scale(loss).backward()
            total += float(loss.detach()) / len(losses)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        self.optimiser.zero_grad()
        return total

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        """Return the validation loss, and each classifier's top-1 and loss on whole videos."""
        data, context, videos = self.data, self.context, self.data.split.val
        if not len(videos):
            return {}
        draws = even_draws(videos, data.cache.sampling.segments, self.recipe.val_segments)
        size = max(1, self.recipe.batch_size // self.recipe.accumulate // context.size)
        batches = [draws[start : start + size] for start in range(0, len(draws), size)]
        self.learner.eval()
        own: list[Layers] = []
        for rgb, flow in load(
            batches[context.rank :: context.size], data.plan.videos, data.cache, context.device
        ):
            with self._mixed_precision():
                own.append({name: x.cpu() for name, x in self.learner(rgb, flow).items()})
        shares = context.gather(own)
        ordered = [shares[i % context.size][i // context.size] for i in range(len(batches))]
        outputs = {name: torch.cat([part[name] for part in ordered]) for name in ordered[0]}

        values, labels = {}, torch.from_numpy(data.plan.labels[videos])
        by_video = {name: x.unflatten(0, (len(videos), -1)) for name, x in outputs.items()}
        for name, scores in video_scores(by_video).items():
            values[f"{name}.top1"] = 100 * float((scores.argmax(dim=1) == labels).double().mean())
            values[f"{name}.loss"] = float(nn.functional.nll_loss((scores + 1e-9).log(), labels))
            values["val_top1"] = values[f"{name}.top1"]  # the last is the fused one
        if self.recipe.use_labels and "val_top1" in values:
            losses = [value for name, value in values.items() if name.endswith(".loss")]
            return values | {"val_loss": sum(losses) / len(losses)}
        targets = data.truth(draws, torch.device("cpu"))[1]
        assert targets is not None
        return values | {"val_loss": float(nn.functional.mse_loss(outputs[TEACHER], targets))}
