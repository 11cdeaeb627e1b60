"""Long recordings, from files and annotations to timelines."""

import shutil

import av
import numpy as np
import openpyxl
import pytest
import xarray
from synthetic import write_recordings, write_video

import tbrnet
from tbrnet.extract.video.readers import Readers
from tbrnet.features.store.store import Store

QUICK = "--preset", "tiny", "--seeds", "1"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """Three annotated recordings and one that is not, with a finished run in `out`."""
    folder = tmp_path_factory.mktemp("lab")
    recordings, annotations = write_recordings(folder)
    header, *lines = annotations.read_text().splitlines(keepends=True)
    annotations.write_text(header + "".join(x for x in lines if "recording3" not in x))
    (folder / "new.csv").write_text(
        header + "".join(x.replace("up", "Up.") for x in lines if "recording3" in x)
    )
    tbrnet.run(
        recordings,
        folder / "out",
        reading=tbrnet.Reading(stride=0.32),
        protocol=tbrnet.Protocol(annotations=annotations),
        training=tbrnet.DecoderTraining(preset="tiny"),
        running=tbrnet.Running(seeds=1),
    )
    return folder


def test_a_run_beats_background_and_shows_its_ethograms(lab):
    table = tbrnet.report(lab / "out/run", out=lab / "page.html").table
    assert (table.index[0], table.index[-1]) == ("selected", "background")
    assert table["time_right"]["selected"] > table["time_right"]["background"] + 20
    assert (lab / "page.html").read_text().count('class="ethogram"') == 3
    results = tbrnet.Run(lab / "out/run").results
    own = results[results["decoder"] == "selected"]
    pooled = np.average(own["time_right"], weights=own["seconds"])
    assert len(own) == 3 and pooled == pytest.approx(table["time_right"]["selected"], abs=0.01)
    assert tbrnet.inspect(lab / "out/run", verify=True)["damaged"] == []


def test_only_what_is_not_annotated_is_suggested(lab):
    rows = tbrnet.read_csv(lab / "out/run/annotate-next.csv")
    assert {row["video"] for row in rows} == {"recording3.mp4"}


def test_the_store_is_plain_zarr_with_a_segment_every_stride(lab):
    data = xarray.open_zarr(lab / "out/features.zarr", consolidated=False)
    is_first = np.char.startswith(data["video"].values.astype("U99"), "recording0")
    times = data["times"].values[is_first].reshape(-1, 2)
    times = np.sort(times[times[:, 1] > times[:, 0]], axis=0)
    with av.open(lab / "recordings/recording0.mp4") as container:
        seconds = container.streams.video[0].frames / 25
    np.testing.assert_allclose(times[:, 0], 0.32 * np.arange(len(times)), atol=1e-5)
    assert abs(len(times) - seconds / 0.32) < 0.51
    assert times[-1, 1] == pytest.approx(seconds)


def test_corrected_annotations_read_no_video(lab, cli, tmp_path, monkeypatch):
    out = shutil.copytree(lab / "out", tmp_path / "out")
    corrected = tmp_path / "corrected.csv"
    corrected.write_text((lab / "annotations.csv").read_text().replace("bounce", "hop"))
    monkeypatch.setattr(Readers, "read", None)
    words = "run", lab / "recordings", out, "--annotations", corrected, *QUICK, "--split", "1"
    assert "--overwrite" in cli(*words, "--encoder", "tiny", status=1).stderr
    assert "hop" in cli(*words, "--encoder", "tiny", "--overwrite").stdout


def test_a_lost_window_is_redone_alone(lab, tmp_path):
    store = shutil.copytree(lab / "out/features.zarr", tmp_path / "store")
    before = Store(store).array("features")[:]
    (store / "features/c.2.0.0").unlink()
    assert len(tbrnet.inspect(store, verify=True)["damaged"]) == 1
    filled = tbrnet.extract_features(lab / "recordings", store)
    assert (filled.added, filled.kept) == (1, 3)
    np.testing.assert_array_equal(Store(store).array("features")[:], before)


def test_the_experiment_is_repeated(lab, cli, tmp_path):
    config = lab / "out/run/experiment.toml"
    cli("train-decoder", "--config", config, lab / "out/features.zarr", tmp_path / "again")
    assert (tmp_path / "again/results.csv").read_text() == (lab / "out/run/results.csv").read_text()


def test_a_bundle_gives_one_timeline_for_a_file_and_for_its_store(lab, tmp_path):
    model = tbrnet.bundle(lab / "out/run", tmp_path / "model")
    video = lab / "recordings/recording3.mp4"
    (answer,) = tbrnet.predict(model, video, timeline=True, overlay=True, out=tmp_path)
    assert (
        answer.intervals == tbrnet.predict(lab / "out/run", lab / "out/features.zarr")[3].intervals
    )
    assert answer.intervals == tbrnet.load(model).predict(video)[0].intervals

    table, _, budget, workbook, overlay = answer.files
    assert table.name == "recording3.timeline.csv"
    assert list(tbrnet.read_csv(table)[0]) == ["start", "end", "label", "score"]
    assert sum(float(row["percent"]) for row in tbrnet.read_csv(budget)) == pytest.approx(100, 1e-3)
    bouts = [own for own in answer.intervals if own.label != "background"]
    assert openpyxl.load_workbook(workbook).active.max_row == 1 + 2 * len(bouts)
    with av.open(video) as original, av.open(overlay) as labelled:
        times = [[frame.time for frame in own.decode(video=0)] for own in (original, labelled)]
    np.testing.assert_allclose(*times, atol=1e-3)


def test_evaluate_scores_new_recordings_and_refuses_copies_of_learned_ones(lab, cli, tmp_path):
    run, new = lab / "out/run", ("--annotations", lab / "new.csv")
    cli("evaluate", run, lab / "recordings", tmp_path / "files", *new)
    cli("evaluate", run, lab / "out/features.zarr", tmp_path / "store", *new)
    model, background = tbrnet.read_csv(tmp_path / "files/results.csv")
    assert float(model["time_right"]) > float(background["time_right"]) + 20
    assert tbrnet.read_csv(tmp_path / "store/results.csv") == [model, background]

    with av.open(lab / "recordings/recording0.mp4") as container:
        frames = [
            x.to_ndarray(format="rgb24", width=96, height=72) for x in container.decode(video=0)
        ]
    write_video(tmp_path / "copies/copy.mp4", frames)
    (tmp_path / "copy.csv").write_text("video,start,end,label\ncopy.mp4,1,2,up\n")
    words = "evaluate", run, tmp_path / "copies", tmp_path / "leak"
    assert "copies" in cli(*words, "--annotations", tmp_path / "copy.csv", status=1).stderr


def test_ablate_gives_every_row_of_table_4(lab, tmp_path):
    run = tbrnet.ablate(
        lab / "out/features.zarr",
        tmp_path / "table",
        training=tbrnet.DecoderTraining(preset="tiny", epochs=1, add_probe=False),
        protocol=tbrnet.Protocol(annotations=lab / "annotations.csv", split=1),
        running=tbrnet.Running(seeds=1),
    )
    assert run.results["time_right"].between(0, 100).sum() == 1 + 7 + 1 + 1


def test_a_final_run_has_no_score_and_predicts(lab, cli, tmp_path):
    store = lab / "out/features.zarr"
    words = "--annotations", lab / "annotations.csv", *QUICK, "--epochs", "2", "--final"
    assert "time right" not in cli("train-decoder", store, tmp_path / "run", *words).stdout
    cli("report", tmp_path / "run")
    assert all(answer.intervals for answer in tbrnet.predict(tmp_path / "run", store))


def test_clips_and_recordings_do_not_mix(lab, shared_out, cli, tmp_path):
    annotations = "--annotations", lab / "annotations.csv"
    clips, recordings = shared_out / "features.zarr", lab / "out/features.zarr"
    assert "--stride" in cli("train-decoder", clips, tmp_path, *annotations, status=1).stderr
    assert "--annotations" in cli("train-decoder", recordings, tmp_path, status=1).stderr
    other = "extract", lab / "recordings", recordings, "--stride", "1"
    assert "stride is 0.32" in cli(*other, status=1).stderr


def test_a_timeline_replaces_no_edit_and_no_other_video(lab, cli, tmp_path):
    words = "predict", lab / "out/run", "--timeline", "--out", tmp_path
    for _ in range(2):
        cli(*words, lab / "out/features.zarr")
    namesake = shutil.copy(lab / "recordings/recording1.mp4", tmp_path / "recording0.mp4")
    assert "another video" in cli(*words, namesake, status=1).stderr
    (tmp_path / "recording2.boris.xlsx").write_text("corrected")
    assert "edited" in cli(*words, lab / "out/features.zarr", status=1).stderr
    assert (tmp_path / "recording2.boris.xlsx").read_text() == "corrected"
    cli(*words, lab / "out/features.zarr", "--overwrite")
