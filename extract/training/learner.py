"""An encoder with what training adds: its classifiers, and a map to a teacher's features."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from tbrnet.extract.inference.engine import Inference, layer_widths
from tbrnet.extract.inference.fusion import fast_gradients, fast_stages, sharing_copy
from tbrnet.extract.models.base import Layers, TwoStream
from tbrnet.extract.models.layers import Conv, ConvNorm
from tbrnet.extract.training.recipe import Recipe
from tbrnet.extract.video.clip import Clip, Crop
from tbrnet.extract.video.readers import Readers
from tbrnet.features.dataset.video import Video
from tbrnet.features.protocol.plan import Plan
from tbrnet.features.runs.run import Trial
from tbrnet.features.runtime.devices import map_on_cores
from tbrnet.features.runtime.errors import UserError, VideoError
from tbrnet.features.runtime.progress import progress
from tbrnet.features.runtime.schedule import History

TEACHER = "teacher"
HEAD_STEP = 2.0  # under Adam, a head's rate times its width: how far one step moves a logit
WEIGHT_DECAY = 0.05


class Learner(nn.Module):
    def __init__(
        self, network: TwoStream, recipe: Recipe, classes: int, teacher_width: int
    ) -> None:
        super().__init__()
        self.network, self.recipe = network, recipe
        self.reads = dict(network.classified) if classes else {}
        self.reads |= {TEACHER: network.feature} if teacher_width else {}
        widths, self.heads = layer_widths(network), nn.ModuleDict()
        for name, layers in self.reads.items():
            outputs = teacher_width if name == TEACHER else classes
            self.heads[name] = head = nn.Linear(sum(widths[layer] for layer in layers), outputs)
            nn.init.zeros_(head.weight)
            nn.init.zeros_(head.bias)
        for layer in network.modules():
            if isinstance(layer, nn.Linear):
                layer.requires_grad_(recipe.train_dense)
            elif isinstance(layer, nn.Dropout):
                layer.p = recipe.inner_dropout
        self.frozen: Callable[[Layers], Layers] = lambda streams: streams

    def place(self, device: torch.device) -> None:
        """Move to `device`, and derive the fast paths. The weights must be loaded by now."""
        if self.recipe.frozen_stages:
            self.network.stages[: self.recipe.frozen_stages].requires_grad_(False)
            lower = sharing_copy(self.network.stages[: self.recipe.frozen_stages]).eval()
            precision = "bfloat16" if device.type == "cuda" else "float32"
            fast = fast_stages(self.network, lower, precision, device).to(device)
            self.frozen = fast.__call__  # not as a module: its weights are not to be saved
        self.to(device)
        if device.type == "cuda":
            for layer in self.modules():
                if isinstance(layer, nn.Conv3d):
                    layer.to(memory_format=torch.channels_last_3d)
        else:
            fast_gradients(self.network)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm3d) and not self.recipe.update_bn_stats:
                layer.eval()
        return self

    def forward(self, rgb: Tensor, flow: Tensor) -> Layers:
        with torch.no_grad():
            streams = self.frozen(self.network.prepare(rgb, flow))
        upper = self.network.stages[self.recipe.frozen_stages :]
        return self.outputs(self.network.read_out(upper(streams)))

    def outputs(self, layers: Layers) -> Layers:
        """Apply each head to an encoder's layers."""
        outputs = {}
        for name, read in self.reads.items():
            parts = [layers[layer] for layer in read]
            if self.recipe.optimiser == "adamw":  # one rate then suits layers of any scale
                parts = [nn.functional.layer_norm(x, x.shape[1:]) for x in parts]
            x = torch.cat(parts, dim=1)
            if name != TEACHER:
                rate = 0.0 if name == self.recipe.undropped else self.recipe.dropout
                x = nn.functional.dropout(
                    x if self.recipe.use_labels else x.detach(), rate, self.training
                )
            outputs[name] = self.heads[name](x).float()
        return outputs

    def losses(self, outputs: Layers, labels: Tensor, targets: Tensor | None) -> Layers:
        """Return each head's loss, summed over the segments."""
        smoothing = self.recipe.label_smoothing if self.training else 0.0
        losses = {
            name: nn.functional.cross_entropy(x, labels, reduction="sum", label_smoothing=smoothing)
            for name, x in outputs.items()
            if name != TEACHER
        }
        if targets is not None:  # as heavy as all the classifiers together
            errors = (outputs[TEACHER] - targets).square().mean(dim=1)
            losses[TEACHER] = errors.sum() * max(1, len(losses))
        return losses

    def optimiser(self) -> torch.optim.Optimizer:
        rate = self.recipe.learning_rate
        body = [weights for weights in self.network.parameters() if weights.requires_grad]
        if self.recipe.optimiser == "sgd":
            return torch.optim.SGD([*body, *self.heads.parameters()], rate, momentum=0.9)
        layers = list(self.network.modules())
        normed = {layer.conv for layer in layers if isinstance(layer, ConvNorm)}
        bare = {layer.weight for layer in layers if isinstance(layer, Conv) and layer not in normed}
        groups: list[dict[str, Any]] = [
            {"params": [weights for weights in body if weights not in bare], "lr": rate},
            {"params": [w for w in body if w in bare], "lr": rate * self.recipe.temporal_lr_scale},
        ]
        for name, head in self.heads.items():
            step = HEAD_STEP / head.get_parameter("weight").shape[1] / (4 if name == TEACHER else 1)
            groups.append({"params": list(head.parameters()), "lr": min(step, 0.01)})
        return torch.optim.AdamW(groups, weight_decay=WEIGHT_DECAY, fused=True)


def video_scores(outputs: Layers) -> Layers:
    """Average (video, segment, class) logits into probabilities. STINP fuses by their mean."""
    scores = {name: x.softmax(dim=2).mean(dim=1) for name, x in outputs.items() if name != TEACHER}
    if len(scores) == 2:
        scores["fused"] = torch.stack(list(scores.values())).mean(dim=0)
    return scores


def classifiers(network: TwoStream, plan: Plan) -> list[str]:
    names = [name for name in network.classified if name != "fused"]
    if not plan.classes:
        return [TEACHER]
    return ["fused", *names] if len(names) > 1 else names


def held_out_scores(learner: Learner, plan: Plan, readers: Readers, device: torch.device) -> Layers:
    """Score every segment of the test videos, through the path that extraction takes."""
    tested = [plan.videos[index] for index in plan.splits[0].test]
    if not tested:
        return {}
    sampling = learner.network.sampling
    inference = Inference(learner.network, sampling, device, all_layers=True)

    @torch.no_grad()
    def score(pair: tuple[Video, Clip | VideoError]) -> Layers:
        video, clip = pair
        if isinstance(clip, VideoError):
            raise UserError(f"{video.name} can no longer be read: {clip}. Mend it, and resume.")
        layers = inference.layers(*Crop().apply(clip.rgb, clip.flow, sampling.size))
        return video_scores({name: x[None] for name, x in learner.outputs(layers).items()})

    pairs = zip(tested, readers.map(tested, sampling), strict=True)
    scored = map_on_cores(score, pairs) if device.type == "cpu" else map(score, pairs)
    parts = list(progress(scored, "Scoring", len(tested)))
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def trial_of(name: str, scores: Layers, plan: Plan, history: History) -> Trial:
    curves: dict[str, list[float]] = {
        key: history.curves[key] for key in ("train_loss", "val_loss") if key in history.curves
    }
    if f"{name}.top1" in history.curves:
        curves |= {f"val_{key}": history.curves[f"{name}.{key}"] for key in ("top1", "loss")}
    own = scores.get(name, torch.empty(0, max(1, len(plan.classes))))
    return Trial.after_epochs(history.best_epochs, curves, own.numpy())
