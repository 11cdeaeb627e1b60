"""An encoder with what training adds: its classifiers, and a map to a teacher's features."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from tbrnet.extract.encoders.base import Layers, TwoStream
from tbrnet.extract.encoders.layers import Conv, ConvNorm
from tbrnet.extract.fast.derive import fast_gradients, sharing_copy
from tbrnet.extract.inference import layer_widths
from tbrnet.extract.training.recipe import Recipe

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
            fast = self.network.fast_stages(lower, precision, device).to(device)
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
        for layer in self.modules() if not self.recipe.train_statistics else ():
            if isinstance(layer, nn.BatchNorm3d):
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
                rate = self.recipe.dropout * (name != self.recipe.undropped)
                x = nn.functional.dropout(
                    x if self.recipe.use_labels else x.detach(), rate, self.training
                )
            outputs[name] = self.heads[name](x).float()
        return outputs

    def losses(self, outputs: Layers, labels: Tensor, targets: Tensor | None) -> Layers:
        """Return each head's loss, summed over the segments."""
        smoothing = self.recipe.label_smoothing * self.training
        losses = {
            name: nn.functional.cross_entropy(x, labels, reduction="sum", label_smoothing=smoothing)
            for name, x in outputs.items()
            if name != TEACHER
        }
        if targets is not None:  # as heavy as all the classifiers together
            losses[TEACHER] = (outputs[TEACHER] - targets).square().mean(dim=1).sum() * max(
                1, len(losses)
            )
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
            {"params": [w for w in body if w in bare], "lr": rate * self.recipe.bare_share},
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
