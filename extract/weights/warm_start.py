"""Starting Res-C3D from ImageNet, by fitting its eight convolutions to VGG-16's thirteen.

Each kernel is a 2-D one at the centre of the 3-D one. It is found by ridge regression from its own
input patches to a VGG layer's pre-activations, so it also makes up for the errors before it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor, nn

from tbrnet.extract.inference.direct import PairPool
from tbrnet.extract.inference.engine import as_input
from tbrnet.extract.inference.fusion import Folded
from tbrnet.extract.models.layers import ConvNorm, Strength
from tbrnet.extract.models.res_c3d import ResC3D
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.video.samples import sample_frames
from tbrnet.extract.weights import hub
from tbrnet.extract.weights.saved import LoadedEncoder
from tbrnet.features.dataset.video import Video
from tbrnet.features.runtime.progress import progress
from tbrnet.features.store.spec import Sampling

VGG = "timm/vgg16.tv_in1k"
# For each of our convolutions: the VGG layers that it stands for, the last one's pre-activations
# being its target, and whether the stage ends there.
STEPS = (
    ((0,), True),
    ((2, 5), True),
    ((7, 10), False),
    ((12, 14), True),
    ((17,), False),
    ((19, 21), True),
    ((24,), False),
    ((26, 28), True),
)
VGG_POOLS_AFTER = {2, 7, 14, 21}
PATCHES = 24_000
RIDGE = 0.01  # as a share of the patches' mean variance
BATCH = 8
pool = PairPool((1, 2, 2))


def fitted(
    encoder: LoadedEncoder, videos: Sequence[Video], sampling: Sampling, readers: Readers
) -> LoadedEncoder:
    """Warm-start `encoder` on frames of `videos`. It reads no label."""
    network = encoder.network
    assert isinstance(network, ResC3D)
    vgg_file = hub.weights_file(VGG)
    samples = sample_frames(videos, sampling, readers)
    warm_start(network, *as_input(samples.rgb, samples.flow), vgg_file)
    return replace(encoder, weights=network.weights_hash(), fitted_on=samples.contents)


@torch.no_grad()
def warm_start(encoder: ResC3D, rgb: Tensor, flow: Tensor, vgg_file: Path) -> None:
    """Fit `encoder` in place, on single frames shaped as its input: (image, channel, 1, h, w)."""
    vgg = _read(vgg_file, "features.")
    images = encoder.prepare(rgb, flow)
    fits = (step for name in images for step in _fit_stream(encoder, name, images[name], vgg))
    for _ in progress(fits, "Warm start", len(images) * len(STEPS)):
        pass
    _copy_dense(encoder, _read(vgg_file, "pre_logits."))
    for name, layer in encoder.stages.named_modules():
        if isinstance(layer, Strength) or name.endswith("shortcut"):
            for weights in layer.parameters():
                if not (encoder.config.literal and isinstance(layer, Strength)):
                    weights.zero_()


def _read(path: Path, prefix: str) -> dict[str, Tensor]:
    with safe_open(path, "pt") as file:
        return {k: file.get_tensor(k) for k in file.keys() if k.startswith(prefix)}  # noqa: SIM118


def _fit_stream(
    encoder: ResC3D, name: str, images: Tensor, vgg: dict[str, Tensor]
) -> Iterator[None]:
    units = [stage.get_submodule(f"units.{name}") for stage in encoder.stages]
    layers = [layer for unit in units for layer in unit.modules() if isinstance(layer, ConvNorm)]
    random = torch.Generator().manual_seed(0)
    ours, theirs = list(images.split(BATCH)), list(images.split(BATCH))  # float16 from then on

    def vgg_layer(number: int) -> Folded:
        return Folded(vgg[f"features.{number}.weight"][:, :, None], vgg[f"features.{number}.bias"])

    def advance(x: Tensor, pooled: bool) -> Tensor:
        return torch.relu(pool(x) if pooled else x)

    for layer, (numbers, ends_stage) in zip(layers, STEPS, strict=True):
        teacher = [vgg_layer(number) for number in numbers]
        each = min(PATCHES // len(ours), ours[-1][:, 0].numel())
        patches = torch.empty(len(ours), each, ours[0].shape[1] * 9)
        targets = torch.empty(len(ours), each, layer.norm.num_features)
        for index, x in enumerate(theirs):
            x = x.float()
            if numbers[0] == 2:  # VGG's first layer is too large to keep for every image
                x = vgg_layer(0)(x).relu_()
            for number, convolve in zip(numbers, teacher, strict=True):
                target = convolve(x)
                x = advance(target, number in VGG_POOLS_AFTER) if number else x
            theirs[index] = x.half()
            patches[index], targets[index] = _sample(ours[index], target, each, random)
        _set(layer, *_ridge(patches.flatten(0, 1), targets.flatten(0, 1)))
        del patches
        student = Folded(*layer.folded())
        for index, x in enumerate(ours):
            ours[index] = advance(student(x.float()), ends_stage).half()
        yield None


def _sample(x: Tensor, y: Tensor, count: int, random: torch.Generator) -> tuple[Tensor, Tensor]:
    """Return 3×3 patches of `x`, as (place, channel × 9), and `y` at their centres."""
    images, _, _, height, width = x.shape
    places = torch.randperm(images * height * width, generator=random)[:count]
    image, row, column = places // (height * width), places // width % height, places % width
    windows = nn.functional.pad(x[:, :, 0], [1] * 4).unfold(2, 3, 1).unfold(3, 3, 1)
    return windows[image, :, row, column].flatten(1), y[image, :, 0, row, column]


def _ridge(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the weights and bias that map `x` to `y`, and the mean and variance of `y`."""
    x_mean, y_mean = x.mean(0), y.mean(0)
    x -= x_mean
    gram = torch.from_numpy(np.matmul(x.numpy().T, x.numpy())).double()  # NumPy does half the work
    gram.diagonal().add_(RIDGE * gram.diagonal().mean() + 1e-6)
    weights = torch.cholesky_solve((x.T @ y).double(), torch.linalg.cholesky(gram)).float()
    return weights.T, y_mean - x_mean @ weights, y_mean, y.var(0)


def _set(layer: ConvNorm, weights: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> None:
    """Give batch norm the true statistics, so that training it starts from the same function."""
    kernel, norm = layer.conv.get_parameter("weight").zero_(), layer.norm
    kernel[:, :, 1] = weights.unflatten(1, (-1, 3, 3))
    norm.running_mean, norm.running_var = mean - bias, variance
    norm.weight.copy_((variance + norm.eps).sqrt())
    norm.bias.copy_(mean)


def _copy_dense(encoder: ResC3D, vgg: dict[str, Tensor]) -> None:
    """Share each of fc6's 7×7 weights among the 4×4 cells that it overlaps."""
    overlap = torch.eye(7).repeat_interleave(4, dim=1).view(7, 4, 7).sum(dim=2) / 4
    fc6 = vgg["pre_logits.fc1.weight"].view(-1, 49) @ torch.kron(overlap, overlap)
    for layers, weights, bias in (
        (encoder.fc6, fc6, vgg["pre_logits.fc1.bias"]),
        (encoder.fc7, vgg["pre_logits.fc2.weight"], vgg["pre_logits.fc2.bias"]),
    ):
        for layer in layers.values():
            layer.load_state_dict({"weight": weights.view(len(bias), -1), "bias": bias})
