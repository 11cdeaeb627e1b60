"""Running an encoder over clips, at a chosen precision, on all that the device has."""

import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tbrnet.extract.inference.fusion import Folded, accelerate, sharing_copy
from tbrnet.extract.inference.int8 import Calibration
from tbrnet.extract.models.base import Encoder, Layers, TwoStream
from tbrnet.extract.settings import MIRRORED_VIEWS, VIEWS
from tbrnet.extract.video.clip import Clip, Crop
from tbrnet.extract.video.flow import LEVELS_PER_PIXEL
from tbrnet.features.runtime.devices import (
    EXACT_FLOAT32,
    Batcher,
    alone_on,
    map_on_cores,
    sleep_until_done,
)
from tbrnet.features.runtime.errors import UserError, VideoError
from tbrnet.features.store.spec import FeatureSpec, Sampling
from tbrnet.features.store.writer import Extracted

CPU = torch.device("cpu")
GPU_SEGMENTS = 96  # a batch, until memory runs out
HALVES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
RESERVED = {
    "features",
    "views",
    "video",
    "label",
    "record",
    "record_copy",
    "earlier",
    "times",
    "look",
    "thumbnail",
    "encoder",
}


def as_input(
    rgb: NDArray[np.uint8], flow: NDArray[np.int8], device: torch.device = CPU
) -> tuple[Tensor, Tensor]:
    """Turn cropped (segment, frame, height, width, channel) bytes into an encoder's arguments."""

    def send(array: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(array)
        if device.type == "cuda":
            tensor = tensor.pin_memory()
        return tensor.to(device, non_blocking=device.type == "cuda").movedim(-1, 1).float()

    return send(rgb).div_(255), send(flow).div_(LEVELS_PER_PIXEL)


def blank_segment(sampling: Sampling) -> tuple[NDArray[np.uint8], NDArray[np.int8]]:
    rgb = np.zeros((1, sampling.frames, sampling.size, sampling.size, 3), np.uint8)
    return rgb, np.zeros((1, sampling.flows, sampling.flow_size, sampling.flow_size, 2), np.int8)


@torch.no_grad()
def layer_widths(encoder: TwoStream) -> dict[str, int]:
    layers = encoder.eval()(*as_input(*blank_segment(encoder.sampling)))
    return {name: x.shape[1] for name, x in layers.items()}


def extracted(clip: Clip, arrays: dict[str, NDArray[Any]]) -> Extracted:
    return Extracted(
        arrays=arrays,
        times=clip.times,
        perceptual_signature=clip.perceptual_signature,
        thumbnail=clip.thumbnail(),
        signature=clip.signature,
        is_reinterpreted=clip.is_reinterpreted,
    )


def quantisable(network: nn.Module) -> list[Folded]:
    return [x for x in network.modules() if isinstance(x, Folded) and x.can_quantise]


class Inference:
    """The fast form of an encoder. The encoder itself is left as it was."""

    def __init__(
        self,
        encoder: Encoder,
        sampling: Sampling,
        device: torch.device = CPU,
        *,
        precision: str = "float32",
        all_layers: bool = False,
        views: int = 0,
        mirror: bool = False,
        calibration: Sequence[list[Any]] = (),
    ) -> None:
        self.sampling, self.device, self.half = sampling, device, HALVES.get(precision)
        places = (MIRRORED_VIEWS if mirror else VIEWS)[:views]
        self.crops = [Crop(), *(Crop(*place) for place in places)]
        self.batcher = Batcher(
            GPU_SEGMENTS if device.type == "cuda" else sampling.segments, "segment"
        )
        # On the default stream, a batch's copy would wait for the kernels of the one before.
        self.copying = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.launching = threading.Lock()  # only one batch's activations are held at a time
        self.network = sharing_copy(encoder).eval()
        accelerate(self.network, precision, device, all_layers)
        self.network.to(device)
        for folded, seen in zip(quantisable(self.network), calibration, strict=bool(calibration)):
            folded.calibration = Calibration.from_json(seen)
        for layer in self.network.modules():
            if self.half and isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d):
                layer.to(self.half)  # once, where autocast would at every call

        # A first segment shows the layers' widths, and lets each layer choose its kernel.
        widths = {name: x.shape[1] for name, x in self.layers(*blank_segment(sampling)).items()}
        self.feature = [(name, widths.pop(name)) for name in encoder.feature or list(widths)]
        self.extra = list(widths.items()) if all_layers else []
        for name, _ in self.extra:
            if name in RESERVED or not name.isidentifier():
                raise UserError(f"A stored layer can't be named {name!r}.")

    @classmethod
    def for_spec(cls, spec: FeatureSpec, encoder: Encoder, device: torch.device) -> Self:
        """Return the fast path that makes the features of `spec`."""
        return cls(
            encoder,
            spec.sampling,
            device,
            precision=spec.precision,
            all_layers=spec.all_layers,
            views=spec.views,
            mirror=spec.has_mirrors,
            calibration=spec.calibration,
        )

    def layers(self, rgb: NDArray[np.uint8], flow: NDArray[np.int8]) -> Layers:
        """Encode cropped segments. The results are float32, on the CPU."""
        with alone_on(self.device):  # a cluster's worker calls this from several threads
            parts = self.batcher.map(
                lambda batch: self._forward(*self._send(rgb[batch], flow[batch])), len(rgb)
            )
            return {n: torch.cat([part[n] for part in parts]) for n in parts[0]}

    def _send(self, rgb: NDArray[np.uint8], flow: NDArray[np.int8]) -> tuple[Tensor, Tensor]:
        if self.copying is None:
            return as_input(rgb, flow, self.device)
        with torch.cuda.stream(self.copying):
            inputs = as_input(rgb, flow, self.device)
        computing = torch.cuda.current_stream(self.device)
        computing.wait_stream(self.copying)
        for x in inputs:
            x.record_stream(computing)  # its memory must outlast the kernels that read it
        return inputs

    def _forward(self, rgb: Tensor, flow: Tensor) -> Layers:
        with ExitStack() as modes:
            modes.enter_context(torch.inference_mode())
            if self.half:
                modes.enter_context(torch.autocast(self.device.type, self.half))
            if self.device.type in EXACT_FLOAT32:
                modes.enter_context(EXACT_FLOAT32[self.device.type])
            if self.device.type == "cuda":
                modes.enter_context(self.launching)
            output = self.network(rgb, flow)
            layers = {"feature": output} if isinstance(output, Tensor) else output
            sleep_until_done(self.device)
            # Still inside the lock, or the copy would wait for the next batch's kernels.
            layers = {name: x.float().cpu() for name, x in layers.items()}
        for name, x in layers.items():
            if x.ndim != 2 or len(x) != len(rgb):
                raise UserError(f"The encoder's {name} is {tuple(x.shape)}, not (segment, width).")
        return layers

    def encode(self, clips: Sequence[Clip | VideoError]) -> list[Extracted | VideoError]:
        """Encode clips as one batch. Errors pass through."""
        size = self.sampling.size
        good = [clip for clip in clips if isinstance(clip, Clip)]
        crops = [crop.apply(clip.rgb, clip.flow, size) for clip in good for crop in self.crops]
        layers = self.layers(*map(np.concatenate, zip(*crops, strict=True))) if good else {}
        shape = (len(good), len(self.crops), -1)
        by_clip = (
            {n: x.unflatten(0, shape)[i] for n, x in layers.items()} for i in itertools.count()
        )
        return [self._stored(c, next(by_clip)) if isinstance(c, Clip) else c for c in clips]

    def _stored(self, clip: Clip, layers: Layers) -> Extracted | VideoError:
        """`layers` are (crop, segment, width)."""
        features = torch.cat([layers[name] for name, _ in self.feature], dim=-1)
        tensors = {"features": features[0]} | {name: layers[name][0] for name, _ in self.extra}
        if len(features) > 1:
            tensors["views"] = features[1:]
        arrays = {name: x.half().numpy() for name, x in tensors.items()}
        if not all(np.isfinite(array).all() for array in arrays.values()):
            return VideoError("a feature is NaN, or overflows float16 (65,504)")
        return extracted(clip, arrays)

    def map(self, clips: Iterable[Clip | VideoError]) -> Iterator[Extracted | VideoError]:
        """Encode a stream of clips, in order. On a CPU each core takes a whole video."""
        if self.device.type == "cpu":
            yield from map_on_cores(lambda clip: self.encode([clip])[0], clips)
            return
        stream = iter(clips)
        count = max(1, GPU_SEGMENTS // (self.sampling.segments * len(self.crops)))
        batches = iter(lambda: list(itertools.islice(stream, count)), [])
        if self.device.type == "cuda":  # one batch is cropped and copied while the other is encoded
            results = map_on_cores(self.encode, batches, 2)
        else:
            results = map(self.encode, batches)
        yield from itertools.chain.from_iterable(results)
