"""What each release wrote must keep opening. `formats/N` is never rewritten."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from synthetic import write_video

import tbrnet
from tbrnet.features.runtime.files import FORMATS
from tbrnet.features.store.store import Store

KEPT = Path(__file__).with_name("formats")


def stripes(path, step, phase):
    """A lossless video that owes nothing to a random generator."""
    columns = np.arange(48)[None, :, None] + np.zeros((40, 1, 3), int)
    frames = (
        (np.sin((columns - step * t + phase) / 3) * 100 + 128).astype(np.uint8) for t in range(8)
    )
    return write_video(path, frames, "ffv1", pix_fmt="bgr0")


def test_the_current_formats_are_kept():
    assert all((KEPT / str(version) / kind).exists() for kind, version in FORMATS.items())


@pytest.mark.parametrize("version", sorted(path.name for path in KEPT.glob("[0-9]*")))
def test_old_results_open_whole(version, tmp_path):
    old = shutil.copytree(KEPT / version, tmp_path / "old")
    for kind in ("store", "encoder", "run"):
        facts = tbrnet.inspect(old / kind, verify=True)
        assert (facts["kind"], facts["damaged"]) == (kind, [])
    assert len(tbrnet.report(old / "run", old / "encoder").lines) == {"1": 6, "2": 8}[version]
    assert tbrnet.import_features(old / "export", tmp_path / "imported").added == 8
    run = tbrnet.train_decoder(
        old / "store",
        tmp_path / "new",
        protocol=tbrnet.Protocol(ungrouped=True),
        running=tbrnet.Running(seeds=1),
    )
    assert run.manifest.splits[0].videos == tbrnet.Run(old / "run").manifest.splits[0].videos

    row = tbrnet.read_csv(old / "run/predictions.csv")[0]
    step, phase = {"left": -1, "right": 1}[row["label"]], int(Path(row["video"]).stem)
    (answer,) = tbrnet.predict(old / "run", stripes(tmp_path / "videos/x.mkv", step, phase))
    assert answer.scores[row["predicted"]] == pytest.approx(float(row["probability"]), abs=2e-3)
    tbrnet.extract_features(tmp_path / "videos", old / "store")
    store = Store(old / "store")
    rows = [
        index for index, video in enumerate(store.videos) if video.name in (row["video"], "x.mkv")
    ]
    then, now = store.read("features", rows).astype(np.float32)
    assert np.linalg.norm(now - then) < 0.02 * np.linalg.norm(then)


@pytest.mark.parametrize("version", sorted(path.name for path in KEPT.glob("[0-9]*")))
def test_an_old_run_grows_without_losing_a_score(version, tmp_path):
    old = shutil.copytree(KEPT / version, tmp_path / "old")
    before = {path: path.read_bytes() for path in old.glob("run/cells/*")}
    run = tbrnet.train_decoder(
        old / "store",
        old / "run",
        training=tbrnet.DecoderTraining(preset="tiny", hidden=2, width=4),
        protocol=tbrnet.Protocol(ungrouped=True),
        running=tbrnet.Running(seeds=2),
    )
    assert len(tbrnet.read_csv(old / "run/results.csv")) == 5 * 2
    # Format 1's probe is fitted again, for the validation scores that a blend needs.
    assert sum(path.read_bytes() != data for path, data in before.items()) == (version == "1")
    blend = "bilstm-attention-shortcut+probe"
    rows = [r for r in tbrnet.read_csv(old / "run/predictions.csv") if r["decoder"] == blend]
    rows = [row for row in rows if row["video"] == rows[0]["video"]]
    step, phase = {"left": -1, "right": 1}[rows[0]["label"]], int(Path(rows[0]["video"]).stem)
    (answer,) = tbrnet.predict(run, stripes(tmp_path / "x.mkv", step, phase), decoder=blend)
    left = [abs((r["predicted"] != "left") - float(r["probability"])) for r in rows]
    assert answer.scores["left"] == pytest.approx(np.mean(left), abs=2e-3)


def test_a_run_of_format_1_is_bundled_with_its_guard(tmp_path):
    old = shutil.copytree(KEPT / "1", tmp_path / "old")
    video = stripes(tmp_path / "x.mkv", 1, 3)
    before = tbrnet.predict(old / "run", video)
    tbrnet.bundle(old / "run", tmp_path / "model")
    store = shutil.move(old / "store", tmp_path / "store")
    shutil.rmtree(old)
    assert tbrnet.predict(tmp_path / "model", video) == before
    with pytest.raises(tbrnet.LeakError):
        tbrnet.evaluate(tmp_path / "model", store, tmp_path / "scores")


def test_the_kept_model_predicts_as_its_run(tmp_path):
    assert tbrnet.inspect(KEPT / "2/model", verify=True)["damaged"] == []
    video = stripes(tmp_path / "x.mkv", 1, 3)
    (answer,) = tbrnet.predict(KEPT / "2/model", video)
    assert answer.label and [answer] == tbrnet.predict(KEPT / "2/run", video)
