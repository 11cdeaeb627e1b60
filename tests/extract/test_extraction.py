import os
import shutil
import signal
from dataclasses import replace

import kills
import numpy as np
import pytest
from distributed import LocalCluster
from precision import cosines, features
from synthetic import moving_square, write_video
from torch.nn import Dropout, Flatten, Linear, Sequential

import tbrnet
from tbrnet import Extraction, Hardware, Reading
from tbrnet.extract import store_encoder
from tbrnet.extract.models.base import seed_weights
from tbrnet.extract.store_encoder import extract_on
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.weights import catalog, hub
from tbrnet.features.dataset import identity
from tbrnet.features.store.store import Store
from tbrnet.features.store.writer import Writer

TINY = {"encoder": "tiny", "reading": Reading(segments=4)}


@pytest.fixture
def filled(shared_out, videos, tmp_path):
    store = shutil.copytree(shared_out / "features.zarr", tmp_path / "s")
    assert tbrnet.extract_features(videos, store).added == 0
    return store


def test_a_call_with_nothing_to_do_reads_no_video(filled, videos, monkeypatch):
    monkeypatch.setattr(identity, "file_hash", None)
    monkeypatch.setattr(Readers, "read", None)
    assert tbrnet.extract_features(videos, filled).kept == 18


def test_the_store_follows_the_files(filled, videos, tmp_path):
    (videos / "up/take0_up.mp4").rename(videos / "left/moved.mp4")
    (videos / "up/take1_up.mp4").unlink()
    write_video(videos / "up/take2_up.mp4", moving_square("bounce", 5, 9))
    assert tbrnet.extract_features(videos, filled).added == 1
    facts = tbrnet.inspect(filled)
    assert (facts["absent"], facts["classes"]) == (1, {"left": 7, "right": 6, "up": 4})
    tbrnet.extract_features(videos, tmp_path / "fresh", **TINY, hardware=Hardware(workers=1))
    assert (features(filled) == features(tmp_path / "fresh")).all()


@pytest.mark.parametrize(
    ("words", "difference"),
    [
        (("--encoder", "random"), "encoder is tiny in the store and random here"),
        (("--segments", 5), "segments is 4 in the store and 5 here"),
        (("--precision", "int8"), "precision is float32"),
        (("--no-shortcuts",), "shortcuts is True"),
        (("--region", "0,0,.5,1"), "region is None"),
    ],
)
def test_other_settings_are_refused_by_name(cli, shared_out, shared_videos, words, difference):
    assert (
        difference
        in cli("extract", shared_videos, shared_out / "features.zarr", *words, status=1).stderr
    )


def test_views_and_layers_leave_the_feature_as_it_is(shared_videos, shared_out, tmp_path):
    tbrnet.extract_features(
        shared_videos, tmp_path / "s", **TINY, extraction=Extraction(views=2, all_layers=True)
    )
    plain, views = features(shared_out / "features.zarr"), features(tmp_path / "s", "views")
    np.testing.assert_allclose(features(tmp_path / "s"), plain, atol=1e-2, rtol=2e-3)
    assert views.shape == (18, 2, 4, 128) and not np.allclose(views[:, 0], plain, atol=0.1)
    sweep = {"layers": ["appearance+motion", "appearance_conv5+motion_fc6"], "epochs": [1]}
    run = tbrnet.ablate(
        tmp_path / "s", tmp_path / "run", sweep=sweep, protocol=tbrnet.Protocol(split=1)
    )
    assert [row.settings.get("views") for row in run.manifest.rows] == [2, 2, 0, 0, *[None] * 4]


class Drift(tbrnet.Encoder):
    """The mean flow to the right, which a mirror negates."""

    sampling = tbrnet.Sampling(segments=1, frames=2, size=48, flow="dis-fast")

    def forward(self, rgb, flow):
        return flow[:, :1].mean(dim=(2, 3, 4))


@pytest.mark.parametrize("mirror", [None, True, "format 1"])
def test_views_are_mirrored_only_on_request(videos, tmp_path, mirror):
    store, clips = tmp_path / "s", videos / "right"
    late = (clips / "take0_right.mp4").rename(tmp_path / "late.mp4")
    extraction = Extraction(views=9, mirror=mirror and True)
    tbrnet.extract_features(clips, store, encoder=Drift(), extraction=extraction)
    if mirror == "format 1":
        with Writer.open(store) as writer:
            spec = replace(writer.header.spec, mirror=None)
            writer.set_header(replace(writer.header, spec=spec))
    late.rename(clips / late.name)
    assert tbrnet.extract_features(clips, store, encoder=Drift()).added == 1
    mirrored = Store(store).header.mirrored_views
    assert sum(mirrored) == (5 if mirror else 0)
    assert (features(store, "views")[..., 0, 0] < 0).tolist() == [mirrored] * 6
    with pytest.raises(tbrnet.UserError, match="mirror is"):
        tbrnet.extract_features(clips, store, extraction=Extraction(mirror=not mirror))


def test_int8_is_calibrated_once(videos, shared_out, tmp_path):
    (videos / "up").rename(tmp_path / "up")
    tbrnet.extract_features(videos, tmp_path / "s", **TINY, extraction=Extraction(precision="int8"))
    header = Store(tmp_path / "s").header
    (tmp_path / "up").rename(videos / "up")
    assert tbrnet.extract_features(videos, tmp_path / "s").added == 6
    assert Store(tmp_path / "s").header == header and len(header.calibrated_on) == 12
    assert 0.98 < cosines(tmp_path / "s", shared_out / "features.zarr").mean() < 0.99999


def test_int8_calibrated_on_still_videos_keeps_room_for_motion(videos, shared_out, tmp_path):
    for grey in range(32):
        write_video(tmp_path / f"still/{grey}.mp4", [np.full((60, 80, 3), 8 * grey, np.uint8)] * 2)
    int8 = Extraction(precision="int8")
    tbrnet.extract_features(tmp_path / "still", tmp_path / "s", **TINY, extraction=int8)
    tbrnet.extract_features(videos, tmp_path / "s")
    assert cosines(tmp_path / "s", shared_out / "features.zarr").mean() > 0.98


def test_a_value_that_overflows_fails_its_video(shared_videos, tmp_path):
    class Loud(tbrnet.Encoder):
        sampling = tbrnet.Sampling(segments=1, size=16, flow=None)

        def forward(self, rgb, flow):
            return rgb.mean(dim=(2, 3, 4)) * 1e6

    failed = tbrnet.extract_features(shared_videos / "up", tmp_path, encoder=Loud()).failed
    assert len(failed) == 6 and "overflows" in failed["take0_up.mp4"]


def test_the_warm_start_stays_with_its_store_until_outgrown(videos, tmp_path, monkeypatch):
    monkeypatch.setitem(catalog.TRAINABLE, "res-c3d", catalog.TRAINABLE["tiny"])
    monkeypatch.setattr(hub, "weights_file", lambda _: None)
    monkeypatch.setattr(
        "tbrnet.extract.weights.warm_start.warm_start",
        lambda net, rgb, *_: seed_weights(net, int(rgb.sum())),
    )
    monkeypatch.setattr("tbrnet.extract.extraction.OUTGROWN", 3)
    store, reading = tmp_path / "s", Reading(segments=1)
    tbrnet.extract_features(videos / "up", store, reading=reading)
    first = Store(store).header
    assert tbrnet.inspect(store / "encoder", verify=True)["weights"] == first.spec.weights
    with pytest.raises(tbrnet.UserError, match=r"--refit.*--keep-fit"):
        tbrnet.extract_features(videos, store)
    assert tbrnet.extract_features(videos, store, extraction=Extraction(keep_fit=True)).added == 12
    assert Store(store).header.fingerprint == first.fingerprint
    with monkeypatch.context() as offline, pytest.raises(TypeError):
        offline.setattr(hub, "weights_file", None)
        tbrnet.extract_features(videos, store, extraction=Extraction(refit=True))
    assert tbrnet.inspect(store)["done"] == 18
    assert tbrnet.extract_features(videos, store, extraction=Extraction(refit=True)).added == 18
    assert len(Store(store).header.fitted_on) == 18
    assert Store(store).header.fingerprint != first.fingerprint


def test_random_kills_end_with_the_same_store(shared_videos, tmp_path):
    assert kills.survive(shared_videos, tmp_path, kills=3) == 3


def test_a_cluster_that_loses_a_worker_writes_the_same(
    shared_videos, shared_out, tmp_path, monkeypatch
):
    local = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with LocalCluster(
        n_workers=2, threads_per_worker=2, worker_dashboard_address="127.0.0.1:0", **local
    ) as cluster:
        victims = [next(iter(cluster.workers.values())).pid]

        def kill_midway(*arguments):
            for number, result in enumerate(extract_on(*arguments)):
                if number == 3 and victims:  # some videos are under way, and some not yet sent
                    os.kill(victims.pop(), signal.SIGKILL)
                yield result

        monkeypatch.setattr(store_encoder, "extract_on", kill_midway)
        address = cluster.scheduler_address
        tbrnet.extract_features(
            shared_videos, tmp_path / "s", **TINY, extraction=Extraction(scheduler=address)
        )
        assert not victims
        other = shutil.copytree(tmp_path / "s", tmp_path / "other")
        with Writer.open(other) as writer:  # as if older libraries had given other features
            writer.note(versions=[{"torch": "1.0"}])
            writer.put(range(18), {"features": 2 * writer.read("features", range(18))})
            writer.forget([0])
        with pytest.raises(tbrnet.UserError, match=r"now gives other .*torch was 1\.0"):
            tbrnet.extract_features(shared_videos, other, extraction=Extraction(scheduler=address))
        with pytest.raises(tbrnet.OptionError, match="cuda:99 can't be used"):  # says the worker
            absent = {
                "extraction": Extraction(scheduler=address),
                "hardware": Hardware(device="cuda:99"),
            }
            tbrnet.extract_features(shared_videos, tmp_path / "gpu", **TINY, **absent)
        assert Store(tmp_path / "gpu").videos

        class Typed(tbrnet.Encoder):  # a worker can't read this class's source
            def forward(self, rgb, flow):
                return rgb.mean(dim=(2, 3, 4))

        own = {"encoder": Typed(), "extraction": Extraction(scheduler=address)}
        assert tbrnet.extract_features(shared_videos / "up", tmp_path / "own", **own).added == 6
        assert (features(tmp_path / "s") == features(shared_out / "features.zarr")).all()

        settings = {
            "sweep": {"hidden": [4, 8], "preset": "tiny"},
            "modules": {
                "own": lambda width, classes: Sequential(
                    Flatten(), Dropout(), Linear(4 * width, classes)
                )
            },
            "protocol": tbrnet.Protocol(split=1),
        }
        for name, scheduler in (("here", None), ("there", address)):
            running = tbrnet.Running(seeds=2, scheduler=scheduler)
            tbrnet.ablate(tmp_path / "s", tmp_path / name, running=running, **settings)
    assert (tmp_path / "here/predictions.csv").read_text() == (
        tmp_path / "there/predictions.csv"
    ).read_text()
