"""Where and when a model looked: the gradient of its answer, times the input."""

from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from tbrnet.extract.inference.engine import as_input
from tbrnet.extract.inference.fusion import fast_gradients, sharing_copy
from tbrnet.extract.video.clip import Crop
from tbrnet.features.dataset.video import Video
from tbrnet.features.runtime.errors import VideoError
from tbrnet.features.runtime.pictures import drawing
from tbrnet.features.runtime.progress import progress
from tbrnet.prediction.encoders import LiveEncoder
from tbrnet.prediction.voter import Encoded, Voter

MOST_SEGMENTS = 16
BLUR = 0.04  # of the crop's side


def explain(
    voter: Voter, video: Video, encoded: Encoded, label: int, title: str, path: Path
) -> None:
    """Draw the saliency of the class `label`, for the first encoder that the decoders read."""
    tensors = {key: x.requires_grad_() for key, x in encoded.arrays.items()}
    (votes,) = voter.decoders(voter.decoders.features(tensors)[None])
    against = votes[torch.arange(len(votes)) != label].sum()
    (votes[label].log() - (against + 1e-30).log()).backward()  # log odds never level off
    first, gradients, supports = next(iter(voter.encoders)), {}, []
    for number, part in voter.decoders.selection.parts:
        if number == first:
            x, columns = tensors[number, part.array], slice(part.start, part.start + part.width)
            assert x.grad is not None
            gradients[part.name] = x.grad[:, columns]
            supports.append((x.grad * x.detach())[:, columns].sum(dim=1))
    _draw(voter.first_encoder, video, gradients, torch.stack(supports).sum(dim=0), title, path)


def _draw(
    live: LiveEncoder,
    video: Video,
    gradients: dict[str, Tensor],
    when: Tensor,
    title: str,
    path: Path,
) -> None:
    """`gradients` are the answer's, for each layer as (segment, width); `when` is by segment."""
    clip = live.readers.read(video, live.sampling)
    if isinstance(clip, VideoError):
        raise clip
    frames, flows = Crop().apply(clip.rgb, clip.flow, live.sampling.size)
    network, device = sharing_copy(live.encoder.network).eval(), live.inference.device
    fast_gradients(network.to(device))
    shown = np.unique(np.linspace(0, len(frames) - 1, MOST_SEGMENTS).round().astype(int)).tolist()
    maps: dict[str, list[np.ndarray]] = {}
    for segment in progress(shown, "Saliency"):
        inputs = [x.requires_grad_() for x in as_input(frames[[segment]], flows[[segment]], device)]
        output = network(*inputs)
        layers = {"feature": output} if isinstance(output, Tensor) else output
        torch.stack(
            [layers[n][0] @ g[segment].to(device) for n, g in gradients.items()]
        ).sum().backward()
        for name, x in zip(("appearance", "motion"), inputs, strict=True):
            if x.grad is not None and x.numel():
                # The length of a flow of zero has no gradient.
                centred = x.detach() - (x.detach().mean() if name == "appearance" else 0)
                heat = (x.grad.nan_to_num() * centred).abs().sum(dim=(0, 1, 2)).cpu().numpy()
                maps.setdefault(name, []).append(cv2.GaussianBlur(heat, (0, 0), BLUR * len(heat)))

    with drawing(path, 1 + 1.2 * len(shown), 1.8 + 1.25 * len(maps)) as figure:
        figure.suptitle(title[-110:])
        grid = figure.add_gridspec(len(maps) + 1, len(shown))
        for row, (name, heats) in enumerate(maps.items()):
            top = float(np.max(heats)) or 1.0
            for column, (segment, heat) in enumerate(zip(shown, heats, strict=True)):
                axes = figure.add_subplot(grid[row, column])
                axes.imshow(frames[segment, frames.shape[1] // 2], extent=(0, 1, 0, 1))
                axes.imshow(
                    heat, "inferno", vmin=0, vmax=top, alpha=0.8 * heat / top, extent=(0, 1, 0, 1)
                )
                axes.set(xticks=[], yticks=[], ylabel=name if column == 0 else "")
        axes = figure.add_subplot(grid[-1, :])
        axes.bar(
            clip.times.mean(axis=1), when.numpy(), 0.85 * np.diff(clip.times)[:, 0], color="#1f5fa8"
        )
        axes.set(
            xlabel="seconds",
            ylabel="support",
            xlim=(clip.times.min(), clip.times.max()),
            yticks=[0],
        )
