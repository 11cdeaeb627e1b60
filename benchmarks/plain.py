"""The baselines: TBRNet as most PyTorch code would run it. Nothing here uses tbrnet.

Weights and labels are random, because the time does not depend on them.
"""

import itertools
import time

import cv2
import numpy as np
import torch
import zarr
from torch import nn
from torch.utils.data import DataLoader


class Clips:
    """Every frame through OpenCV, then 12 segments of 8 frames with DIS medium flow."""

    def __init__(self, paths, one_segment=False):
        self.paths, self.one_segment = paths, one_segment

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        video, images = cv2.VideoCapture(str(self.paths[index])), []
        while video.grab():
            images.append(cv2.resize(video.retrieve()[1], (171, 128)))
        numbers = np.linspace(0, len(images) - 2, 96).astype(int).reshape(12, 8)
        numbers = numbers[[index % 12]] if self.one_segment else numbers
        estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)

        def flow(number):
            pair = (cv2.cvtColor(x, cv2.COLOR_BGR2GRAY) for x in images[number : number + 2])
            return estimator.calc(*pair, None)

        def stacked(picture):
            array = np.array([[picture(n)[8:120, 29:141] for n in row] for row in numbers])
            return torch.from_numpy(array).float().movedim(-1, 1).contiguous()

        return stacked(images.__getitem__) / 255, stacked(flow)


def convolutions(*widths):
    layers = []
    for narrow, wide in itertools.pairwise(widths):
        layers += [nn.Conv3d(narrow, wide, 3, padding=1), nn.BatchNorm3d(wide), nn.ReLU(True)]
    return nn.Sequential(*layers)


class Residual(nn.Module):
    def __init__(self, *widths):
        super().__init__()
        self.main = convolutions(*widths)
        self.skip = nn.Conv3d(*widths[:2], 1) if widths[0] != widths[1] else nn.Identity()

    def forward(self, x, gated):
        return nn.functional.max_pool3d(self.skip(x) + self.main(gated), 2, ceil_mode=True)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        widths = [(64, 128), (128, 256, 256), (256, 512, 512), (512, 512, 512)]
        self.first = nn.ModuleList(convolutions(channels, 64) for channels in (3, 2))
        self.appearance = nn.ModuleList(Residual(*own) for own in widths)
        self.motion = nn.ModuleList(Residual(*own) for own in widths)
        self.dense = nn.ModuleList(nn.Linear(width, 4096) for width in (8192, 8192, 4096))

    def forward(self, *inputs):
        a, m = (
            nn.functional.max_pool3d(f(x), (1, 2, 2))
            for f, x in zip(self.first, inputs, strict=True)
        )
        for appearance, motion in zip(self.appearance, self.motion, strict=True):
            a, m = appearance(a, a * m), motion(m, m)
        a, m = self.dense[0](a.flatten(1)).relu(), self.dense[1](m.flatten(1)).relu()
        return torch.cat([a, self.dense[2](m).relu()], dim=1)


def seconds_each(steps):
    """Time an iterator's items, leaving out the first."""
    ends = [time.perf_counter() for _ in steps]
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def loader(clips, device, batch_size=None):
    """Beside a GPU, every core reads."""
    workers = torch.get_num_threads() // (2 if device.type == "cpu" else 1)
    return DataLoader(clips, batch_size, num_workers=max(1, workers))


@torch.no_grad()
def extraction_seconds(paths, device):
    """For each video."""
    encoder, clips = Encoder().to(device).eval(), loader(Clips([paths[0], *paths]), device)
    return seconds_each(encoder(*(x.to(device) for x in clip)).cpu() for clip in clips)


def descend(model, batches):
    optimiser = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)
    for inputs in batches:
        logits = model(*inputs)[:, :101]
        loss = nn.functional.cross_entropy(
            logits, torch.randint(101, (len(logits),)).to(logits.device)
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.item()


def encoder_training_seconds(paths, batch_size, device):
    """For each clip of 8 frames, with flow computed on the fly."""
    loaded = loader(Clips(paths, True), device, batch_size)
    batches = ([x[:, 0].to(device) for x in batch] for batch in loaded)
    return seconds_each(descend(Encoder().to(device), batches)) / batch_size


class Decoder(nn.Module):
    """Both LSTMs read the full-width features, with 256 units a direction."""

    def __init__(self, width):
        super().__init__()
        self.both_ways = nn.LSTM(width, 256, batch_first=True, bidirectional=True)
        self.second = nn.LSTM(width + 512, 256, batch_first=True)
        self.attend, self.out = nn.Linear(512, 1), nn.Linear(256, 101)

    def forward(self, x):
        h = self.both_ways(x)[0]
        o = torch.tanh(self.attend(h)).softmax(1).transpose(1, 2) @ h
        last = self.second(torch.cat([x, o.expand_as(h)], dim=2))[1][0][0]
        return self.out(nn.functional.dropout(last, 0.5))


def decoder_training_seconds(store, device, steps=40):
    """For each video, read from the store one at a time in batches of 32."""
    array = zarr.open_group(store, mode="r")["features"]
    rows = np.random.default_rng(0).integers(array.shape[0], size=(steps + 1, 32))
    loaded = (torch.tensor(np.array([array[i] for i in batch])) for batch in rows)
    batches = ([x.to(device).float()] for x in loaded)
    return seconds_each(descend(Decoder(array.shape[2]).to(device), batches)) / 32
