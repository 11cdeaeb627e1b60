"""Scoring a trained encoder's own classifiers on its split's test videos."""

import torch

from tbrnet.extract.encoders.base import Layers, TwoStream
from tbrnet.extract.inference import Inference
from tbrnet.extract.training.learner import TEACHER, Learner, video_scores
from tbrnet.extract.video.clip import Clip, Crop
from tbrnet.extract.video.readers import Readers
from tbrnet.features.dataset.plan import Plan
from tbrnet.features.dataset.video import Video
from tbrnet.features.devices import map_on_cores
from tbrnet.features.errors import UserError, VideoError
from tbrnet.features.progress import progress
from tbrnet.features.runs.run import Cell
from tbrnet.features.schedule import History


def classifiers(network: TwoStream, plan: Plan) -> list[str]:
    names = [name for name in network.classified if name != "fused"]
    return ["fused"] * (len(names) > 1) + names if plan.classes else [TEACHER]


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


def cell_of(name: str, scores: Layers, plan: Plan, history: History) -> Cell:
    curves: dict[str, list[float]] = {
        key: history.curves[key] for key in ("train_loss", "val_loss") if key in history.curves
    }
    if f"{name}.top1" in history.curves:
        curves |= {f"val_{key}": history.curves[f"{name}.{key}"] for key in ("top1", "loss")}
    own = scores.get(name, torch.empty(0, max(1, len(plan.classes))))
    return Cell.after_epochs(history.best_epochs, curves, own.numpy())
