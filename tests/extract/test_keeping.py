"""A store keeps what is intact, and mixes nothing, through damage, refits, edits and upgrades."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import xarray
import zarr
from precision import features
from synthetic import moving_square, write_video

import tbrnet
from tbrnet import Extraction, Reading
from tbrnet.extract.inference import engine
from tbrnet.extract.inference.engine import Inference
from tbrnet.extract.models.base import named_hash, seed_weights
from tbrnet.extract.video import samples
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.weights import catalog, hub, loading, saved
from tbrnet.features.runtime.errors import VideoError
from tbrnet.features.runtime.files import digest
from tbrnet.features.store.store import Store
from tbrnet.features.store.writer import Writer

TINY = {"encoder": "tiny", "reading": Reading(segments=2)}
QUICK = {
    "protocol": tbrnet.Protocol(folds=2, split=1, ungrouped=True),
    "training": tbrnet.DecoderTraining(preset="tiny", epochs=2),
    "running": tbrnet.Running(seeds=1),
}


def arrays(store):
    return {name: x[:].tolist() for name, x in zarr.open_group(store, mode="r").arrays()}


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def damage(file, harm="flip"):
    data = bytearray(file.read_bytes())
    data[0] ^= 1
    file.write_bytes(data) if harm == "flip" else file.unlink()


def as_format_1(store):
    with Writer.open(store) as writer:
        writer.sign(dict.fromkeys(range(len(writer.videos)), ""))
    shutil.rmtree(store / "record_copy")
    group = json.loads((store / "zarr.json").read_text())
    header = group["attributes"]["tbrnet"]["header"]
    group["attributes"]["tbrnet"] = {"kind": "store", "format": 1, "header": header}
    (store / "zarr.json").write_text(json.dumps(group))


def new_clip(path, seed=99):
    return write_video(path, moving_square("right", seed, 16, 60, 80))


@pytest.fixture(scope="module")
def whole(shared_videos, tmp_path_factory):
    store = tmp_path_factory.mktemp("whole") / "s"
    extraction = Extraction(views=1, all_layers=True)
    tbrnet.extract_features(shared_videos / "up", store, **TINY, extraction=extraction)
    return store


@pytest.fixture
def own(whole, videos, tmp_path):
    """A store and its videos, both free to change."""
    store = shutil.copytree(whole, tmp_path / "s")
    assert tbrnet.extract_features(videos / "up", store).kept == 6
    return store, videos / "up"


@pytest.mark.parametrize(
    ("chunk", "harm"),
    [
        ("thumbnail/c.0", "flip"),
        ("thumbnail/c.0", "remove"),
        ("thumbnail/zarr.json", "flip"),
        ("look/c.0.0", "flip"),
        ("look/c.0.0", "remove"),
        ("times/c.0.0.0", "remove"),
        ("views/c.1.0.0.0", "flip"),
        ("motion_fc6/c.1.0.0", "remove"),
        ("record/c.0", "flip"),
        ("record/zarr.json", "remove"),
        ("record_copy/c.0", "remove"),
    ],
)
def test_damage_beside_the_features_is_named_and_mended(own, tmp_path, chunk, harm):
    store, clips = own
    before, name = arrays(store), chunk.partition("/")[0].removesuffix("_copy")
    damage(store / chunk, harm)
    assert tbrnet.export_features(store, tmp_path / "x.h5") == 6
    facts = tbrnet.inspect(store, verify=True)
    assert facts["done"] == 6 and [line.split(" of ")[0] for line in facts["damaged"]] == [name]
    assert features(store).tolist() == before["features"]
    assert tbrnet.extract_features(clips, store).added == 0
    assert arrays(store) == before and not tbrnet.inspect(store, verify=True)["damaged"]


def test_extract_mends_unasked_and_a_video_that_is_away_stays_marked(own, tmp_path):
    store, clips = own
    before = Store(store).read("look", range(6))
    damage(store / "look/c.0.0")
    away = (clips / "take0_up.mp4").rename(tmp_path / "away.mp4")
    filled = tbrnet.extract_features(clips, store)
    assert (len(filled.mended), filled.absent) == (5, ["take0_up.mp4"])
    looks, is_intact = Store(store).salvage("look", range(6))
    assert is_intact.tolist() == [False] + [True] * 5 and (looks[1:] == before[1:]).all()
    away.rename(clips / "take0_up.mp4")
    assert tbrnet.extract_features(clips, store).mended == ["take0_up.mp4"]


def test_a_dark_video_is_not_damage(tmp_path):
    write_video(tmp_path / "v/dark.mp4", [np.zeros((60, 80, 3), np.uint8)] * 4)
    tbrnet.extract_features(tmp_path / "v", tmp_path / "s", **TINY)
    assert not Store(tmp_path / "s").read("look", [0]).any()
    assert not tbrnet.inspect(tmp_path / "s", verify=True)["damaged"]


def test_a_store_that_cannot_be_written_is_verified(own, monkeypatch):
    def read_only(*_):
        raise PermissionError("Read-only file system")

    store, _ = own
    monkeypatch.setattr(Writer, "open", read_only)
    assert tbrnet.inspect(store, verify=True)["damaged"] == []
    damage(store / "features/c.2.0.0")
    assert tbrnet.inspect(store, verify=True)["damaged"] == ["take2_up.mp4"]


def test_format_1_without_its_records_still_exports_but_gives_no_score(own, tmp_path):
    store, clips = own
    before = features(store)
    as_format_1(store)
    damage(store / "record/c.0")
    for _ in range(2):
        assert tbrnet.inspect(store, verify=True)["damaged"][0].startswith("record of take0_up")
    tbrnet.export_features(store, tmp_path / "x")
    assert (np.load(tmp_path / "x/take3_up.mp4.npy") == before[3]).all()
    with pytest.raises(tbrnet.UserError, match="hashes, groups and splits"):
        Store(store).for_training()
    assert tbrnet.extract_features(clips, store).added == 6
    assert len(Store(store).for_training()) == len(Store(store).videos) == 6


def test_an_encoders_folder_is_verified_as_a_run_too(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "formats/1/encoder", tmp_path / "e")
    assert tbrnet.inspect(folder)["format"] == 1
    cell = next(folder.glob("cells/*"))
    cell.write_bytes(cell.read_bytes()[:20])
    (line,) = tbrnet.inspect(folder, verify=True)["damaged"]
    assert cell.name in line


@pytest.mark.parametrize(("where", "count"), [("another", 1), ("another", 6), ("up", 6)])
def test_namesakes_never_replace_features(own, where, count):
    store, clips = own
    before, first = features(store), clips.rename(clips.with_name("first"))
    second = shutil.copytree(first, clips.with_name(where))
    names = [f"take{number}_up.mp4" for number in range(count)]
    for seed, name in enumerate(names):
        new_clip(second / name, seed)
    filled = tbrnet.extract_features(second, store)
    assert (filled.added, filled.absent, filled.changed) == (count, names, [])
    assert tbrnet.extract_features(first, store).added == 0
    assert (features(store) == before).all()


def test_what_was_edited_or_went_absent_is_said(cli, own):
    store, clips = own
    new_clip(clips / "take1_up.mp4")
    (clips / "take2_up.mp4").unlink()
    said = cli("extract", clips, store).stderr
    assert "changed: take1_up.mp4." in said and f"in {store}: take2_up.mp4." in said
    assert len(Store(store).videos) == 6 and not cli("extract", clips, store).stderr


def test_format_1_gets_its_signatures_once_and_keeps_its_bits(own, monkeypatch):
    store, clips = own
    before = arrays(store)
    as_format_1(store)
    assert tbrnet.inspect(store)["format"] == 1
    monkeypatch.setattr(Inference, "layers", None)
    with monkeypatch.context() as broken:
        broken.setattr(Readers, "read", lambda *_: VideoError("no"))
        assert tbrnet.extract_features(clips, store).kept == 6
    assert tbrnet.extract_features(clips, store).kept == 6
    assert arrays(store) == before and all(video.signature for video in Store(store).videos)
    monkeypatch.setattr(Readers, "read", None)
    assert tbrnet.extract_features(clips, store).kept == 6


def upgrade_opencv(monkeypatch, change):
    real = engine.as_input
    monkeypatch.setattr(cv2, "__version__", "99.0")
    monkeypatch.setattr(engine, "as_input", lambda *given: change(*real(*given)))


def test_what_format_1_misread_is_redone_and_is_no_drift(cli, own):
    store, videos = own
    (videos / "deep").mkdir()
    for number, frame in enumerate(moving_square("up", 5, 8, 60, 80)):
        cv2.imwrite(str(videos / f"deep/{number}.png"), frame[..., 0].astype(np.uint16) * 16)
    tbrnet.extract_features(videos, store)
    right = features(store)
    with Writer.open(store) as writer:  # so lively that the check for drift would take it first
        wrong = np.broadcast_to(np.float16([[0], [99]]), right.shape[1:])
        writer.put([writer.rows()["deep"]], {"features": [wrong]})
    as_format_1(store)
    assert "an earlier release misread them: deep." in cli("extract", videos, store).stderr
    assert (features(store) == right).all()
    assert tbrnet.extract_features(videos, store).added == 0


def test_a_small_change_in_the_flow_passes_and_is_recorded(own, monkeypatch):
    store, clips = own
    version = cv2.__version__
    upgrade_opencv(monkeypatch, lambda rgb, flow: (rgb, 1.007 * flow))
    new_clip(clips / "new.mp4")
    assert tbrnet.extract_features(clips, store).added == 1
    assert tbrnet.inspect(store)["versions"]["opencv"] == f"{version}, 99.0"


@pytest.mark.parametrize(
    ("case", "change"),
    [
        ("recorded", lambda rgb, flow: (rgb, 1.5 * flow)),
        ("format 1", lambda rgb, flow: (rgb.flip(1), flow)),
        ("another folder", lambda rgb, flow: (rgb, flow.flip(1))),
    ],
)
def test_a_real_difference_is_refused_before_anything_changes(own, monkeypatch, case, change):
    store, clips = own
    if case == "format 1":
        as_format_1(store)
    upgrade_opencv(monkeypatch, change)
    before = files(store)
    clips = clips.with_name("another") if case == "another folder" else clips
    new_clip(clips / "new.mp4")
    with pytest.raises(tbrnet.UserError, match=r"now gives other .* into a new one"):
        tbrnet.extract_features(clips, store)
    assert files(store) == before


def test_with_no_old_video_at_hand_the_store_grows_and_says_so(cli, own, monkeypatch):
    store, clips = own
    shutil.rmtree(clips)
    monkeypatch.setattr(cv2, "__version__", "99.0")
    new_clip(clips / "new.mp4")
    assert "and is 99.0), and none of its videos" in cli("extract", clips, store).stderr


@pytest.fixture
def warm_started(videos, tmp_path, monkeypatch):
    """A store with a warm start of its own and a run, and one more video to fit it on."""
    monkeypatch.setitem(catalog.TRAINABLE, "res-c3d", catalog.TRAINABLE["tiny"])
    monkeypatch.setattr(samples, "FRAMES", 19)
    monkeypatch.setattr(hub, "weights_file", lambda _: None)
    monkeypatch.setattr(
        "tbrnet.extract.weights.warm_start.warm_start",
        lambda net, x, *_: seed_weights(net, int(x.sum())),
    )
    tbrnet.extract_features(videos, tmp_path / "s", reading=Reading(segments=2))
    return tmp_path / "s", new_clip(videos / "right/new.mp4")


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_refit_keeps_what_earlier_runs_need(warm_started, videos, tmp_path, overwrite):
    store, clip = warm_started
    run = tbrnet.train_decoder(store, tmp_path / "run", **QUICK)
    before, answer = features(store), tbrnet.predict(run, clip)
    for added in (19, 0):
        refit = {"extraction": Extraction(refit=True), "overwrite": overwrite}
        assert tbrnet.extract_features(videos, store, **refit).added == added
    assert tbrnet.predict(run, clip) == answer and (features(store)[0] != before[0]).any()
    assert len(xarray.open_zarr(store, consolidated=False, chunks=None).video) == 19
    (earlier,) = tbrnet.inspect(store)["earlier"]
    assert (
        not Path(earlier, "features").exists() if overwrite else (features(earlier) == before).all()
    )
    for folder in ("encoder", "earlier/1/encoder"):
        damage(store / folder / saved.WEIGHTS)
    assert tbrnet.inspect(store, verify=True)["damaged"] == [
        f"encoder/{saved.WEIGHTS}",
        f"earlier/1/encoder/{saved.WEIGHTS}",
    ]


def test_a_refit_that_is_cut_short_loses_nothing(warm_started, videos, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    store, _ = warm_started
    before, spec = features(store), Store(store).header.spec
    for owner, step, kept in ((saved, "save", ""), (Writer, "set_header", "earlier/1")):
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(owner, step, full)
            tbrnet.extract_features(videos, store, extraction=Extraction(refit=True))
        assert (features(store / kept) == before).all()
    assert tbrnet.extract_features(videos, store, extraction=Extraction(refit=True)).added == 19
    assert (features(store / "earlier/1") == before).all()
    assert loading.reopen(spec, str(store / "encoder")).weights == spec.weights


def typed_encoder(factor):
    """Define an encoder as a notebook does, with the edit in a helper."""
    names = {"__name__": "__main__", "tbrnet": tbrnet}
    cell = f"""
def scaled(x):
    return {factor} * x

class Mine(tbrnet.Encoder):
    sampling = tbrnet.Sampling(segments=2, frames=1, size=16, flow=None)

    def forward(self, rgb, flow):
        return scaled(rgb.mean(dim=(2, 3, 4)))
"""
    exec(cell, names)
    return names["Mine"]()


def test_an_edited_encoder_never_gets_the_old_features(shared_videos, tmp_path):
    store, clip = tmp_path / "s", shared_videos / "up/take0_up.mp4"
    for added in (18, 0):
        assert (
            tbrnet.extract_features(shared_videos, store, encoder=typed_encoder(1)).added == added
        )
    before, run = features(store), tbrnet.train_decoder(store, tmp_path / "run", **QUICK)
    fingerprint, edited = Store(store).header.fingerprint, typed_encoder(2)
    assert tbrnet.predict(run, clip, encoders=[typed_encoder(1)])[0].label
    with pytest.raises(tbrnet.UserError, match="its code differ"):
        tbrnet.predict(run, clip, encoders=[edited])
    with pytest.raises(tbrnet.UserError, match=r"other code.*overwrite=True"):
        tbrnet.extract_features(shared_videos, store, encoder=edited)
    assert tbrnet.extract_features(shared_videos, store, encoder=edited, overwrite=True).added == 18
    assert (features(store) == 2 * before).all() and Store(store).header.fingerprint != fingerprint


@pytest.mark.parametrize("past", ["format 1", "other versions"])
def test_where_the_code_cannot_be_compared_the_features_are(videos, tmp_path, monkeypatch, past):
    store, clips = tmp_path / "s", videos / "up"
    tbrnet.extract_features(clips, store, encoder=typed_encoder(1))
    if past == "format 1":
        sampling = {"segments": 2, "frames": 1, "step_seconds": 0.08, "size": 16, "flow": None}
        sampling |= {"crop_share": 0.875, "flow_stack": 1, "flow_bound": 20.0, "fps": 25.0}
        weights = digest([named_hash({}, None), None, sampling | {"region": None}])
        with Writer.open(store) as writer:
            spec = replace(writer.header.spec, code=None, weights=weights)
            writer.set_header(replace(writer.header, spec=spec))
        as_format_1(store)
    else:
        monkeypatch.setattr(cv2, "__version__", "99.0")
    with pytest.raises(tbrnet.UserError, match="now gives other"):
        tbrnet.extract_features(clips, store, encoder=typed_encoder(1.05))
    new_clip(clips / "new.mp4")
    assert tbrnet.extract_features(clips, store, encoder=typed_encoder(1)).added == 1
