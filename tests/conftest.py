import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from hypothesis import settings
from synthetic import write_store, write_videos

import tbrnet
from tbrnet.cli import main

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

# Many tests ask for equal bits, which a GPU does not give. `make test-gpu` runs the `cuda` ones.
WANTS_GPU = bool(os.environ.get("TBRNET_REQUIRE_GPU"))
if not WANTS_GPU:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not WANTS_GPU:
        pytest.skip("`make test-gpu` runs it")
    return request.param


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared_videos(tmp_path_factory):
    """Three classes of six. Tests that change files take `videos`."""
    folder = tmp_path_factory.mktemp("videos")
    return write_videos(folder, 6, ("left", "right", "up"), frames=16, height=60, width=80)


@pytest.fixture
def videos(shared_videos, tmp_path):
    return shutil.copytree(shared_videos, tmp_path / "videos")


@pytest.fixture(scope="session")
def shared_out(shared_videos, tmp_path_factory):
    """The folder of a finished `run`, with one split and one seed."""
    out = tmp_path_factory.mktemp("out")
    tbrnet.run(
        shared_videos,
        out,
        reading=tbrnet.Reading(segments=4),
        protocol=tbrnet.Protocol(folds=3, split=1),
        training=tbrnet.DecoderTraining(preset="tiny", epochs=40),
        running=tbrnet.Running(seeds=1),
    )
    return out


@pytest.fixture
def store(tmp_path):
    """Three classes that are easy to tell apart, in ten groups."""
    random, labels = np.random.default_rng(0), np.arange(60) % 3
    features = random.normal(size=(3, 1, 20))[labels] + random.normal(size=(60, 6, 20))
    groups = [f"g{index // 6}" for index in range(60)]
    return write_store(tmp_path / "store.zarr", features, ["abc"[y] for y in labels], groups)


@pytest.fixture
def cli():
    def call(*words, status=0):
        result = CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return call


RANK = """
import sys, torch.distributed, tbrnet
rank, rendezvous, *arguments = sys.argv[1:]
torch.distributed.init_process_group("gloo", "file://" + rendezvous, rank=int(rank), world_size=2)
{}
torch.distributed.destroy_process_group()
"""


@pytest.fixture
def two_ranks(tmp_path):
    """Run a script in both processes of a group, and return their exit statuses."""

    def call(script, *arguments):
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-P", "-c", RANK.format(script)]
        ranks = [
            subprocess.Popen([*command, rank, tmp_path / "rendezvous", *arguments], env=environment)
            for rank in "01"
        ]
        try:
            return [rank.wait(200) for rank in ranks]
        finally:
            for rank in ranks:
                rank.kill()

    return call
