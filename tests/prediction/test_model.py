import shutil
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
from synthetic import moving_square, write_video, write_videos

import tbrnet

SIZE = {"frames": 16, "height": 60, "width": 80}


@pytest.fixture(scope="module")
def model(shared_out, tmp_path_factory):
    """A bundle whose run and store are gone."""
    home = tmp_path_factory.mktemp("model")
    out = shutil.copytree(shared_out, home / "out")
    tbrnet.bundle(out / "run", home / "model")
    shutil.rmtree(out)
    return home / "model"


@pytest.fixture(scope="module")
def new_videos(tmp_path_factory):
    return write_videos(tmp_path_factory.mktemp("new"), 2, ("left", "up", "bounce"), seed=9, **SIZE)


def test_a_bundle_says_what_its_run_says(model, shared_out, new_videos):
    assert tbrnet.predict(model, new_videos) == tbrnet.predict(shared_out / "run", new_videos)
    assert "left, right, up" in (model / "README.md").read_text()
    assert {path.suffix for path in model.rglob("[!.]*.*")} == {".json", ".md", ".safetensors"}


@pytest.mark.parametrize("decoder", ["bilstm-attention-shortcut+probe", "linear"])
def test_another_row_replaces_a_model_only_when_asked(
    cli, model, shared_out, new_videos, tmp_path, decoder
):
    copy, video = shutil.copytree(model, tmp_path / "m"), new_videos / "up/take0_up.mp4"
    (copy / "notes.txt").write_text("mine")
    call = ("bundle", shared_out / "run", copy, "--decoder", decoder)
    assert "--overwrite" in cli(*call, status=1).stderr
    cli(*call, "--overwrite")
    assert tbrnet.predict(copy, video) == tbrnet.predict(shared_out / "run", video, decoder=decoder)
    assert (copy / "notes.txt").exists()
    assert "not empty" in cli("bundle", shared_out / "run", new_videos, status=1).stderr


def test_damage_to_any_file_is_found_and_mended(cli, model, shared_out, tmp_path):
    copy = shutil.copytree(model, tmp_path / "m")
    files = [path for path in copy.rglob("*.*") if path.suffix in (".json", ".safetensors")]
    for file in files:
        whole = file.read_bytes()
        file.write_bytes(whole[:-3] + bytes([whole[-3] ^ 1]) + whole[-2:])
        assert file.name in cli("inspect", copy, "--verify", status=1).stderr
        cli("bundle", shared_out / "run", copy, "--overwrite")
    assert len(files) == 6 and cli("inspect", copy, "--verify")


def test_a_file_its_frames_and_its_store_get_one_answer(model, new_videos, tmp_path):
    loaded, path = tbrnet.load(model), new_videos / "up/take1_up.mp4"
    with av.open(path) as container:
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode()])
    tbrnet.extract_features(new_videos, tmp_path / "s", encoder=model / "encoder")
    stored = tbrnet.predict(model, tmp_path / "s")[-1]
    assert (stored.video, stored.label) == ("up/take1_up.mp4", "up")
    with ThreadPoolExecutor(4) as pool:
        alone = [answer for (answer,) in pool.map(loaded.predict, [path, frames] * 3)]
    for answer in [*alone, *loaded.predict(path, frames, frames, fps=25)]:
        assert answer.scores == pytest.approx(stored.scores, abs=0.01)
    assert loaded.predict(frames, fps=5)[0].scores != alone[1].scores
    assert "missing" in loaded.predict(tmp_path / "gone.mp4")[0].error
    for wrong in (frames / 255, frames[0], frames[:0], [[1], []]):
        with pytest.raises(tbrnet.UserError, match="Give a path, or RGB bytes"):
            loaded.predict(wrong)


def test_a_store_that_was_made_otherwise_is_refused(model, new_videos, tmp_path):
    tbrnet.extract_features(new_videos / "up", tmp_path / "s", encoder="tiny")
    with pytest.raises(tbrnet.UserError, match="differ in segments"):
        tbrnet.predict(model, tmp_path / "s")


def test_the_table_marks_a_clip_that_is_unlike_any(cli, model, shared_out, tmp_path):
    table, split = tmp_path / "answers.csv", tbrnet.Run(shared_out / "run").manifest.splits[0]
    cli("predict", model, shared_out / "features.zarr", "--csv", table)
    rows = tbrnet.read_csv(table)
    assert list(rows[0]) == ["video", "label", "score", "unfamiliar", "left", "right", "up"]
    assert {row["unfamiliar"] for row in rows if row["video"] not in split.videos} == {"False"}
    (tmp_path / "list.csv").write_text("path,label\n")
    refused = cli("predict", model, "x.mp4", "--csv", tmp_path / "list.csv", status=1)
    assert "did not make it" in refused.stderr


def test_evaluate_scores_new_videos_and_names_the_classes_that_lack(
    cli, model, new_videos, tmp_path
):
    said = cli("evaluate", model, new_videos, tmp_path / "e").stdout
    assert "lacks the classes bounce" in said and "lack the model's classes right" in said
    (row,) = tbrnet.read_csv(tmp_path / "e/results.csv")
    answers = [a for a in tbrnet.predict(model, new_videos) if not a.video.startswith("bounce")]
    right = np.mean([answer.video.startswith(answer.label) for answer in answers])
    assert (row["decoder"], row["n_test"], float(row["top1"])) == ("model", "4", 100 * right)
    assert "F1" in (tmp_path / "e/report.html").read_text()
    tbrnet.extract_features(new_videos, tmp_path / "s", encoder=model / "encoder")
    assert (
        tbrnet.evaluate(model, tmp_path / "s", tmp_path / "f").table["top1"].iloc[0] == 100 * right
    )


def test_evaluate_refuses_a_training_video_and_its_copy(model, shared_videos, shared_out, tmp_path):
    with pytest.raises(tbrnet.LeakError, match="12 of these videos"):
        tbrnet.evaluate(model, shared_videos, tmp_path / "e")
    tested = tbrnet.Run(shared_out / "run").manifest.splits[0].videos
    number = next(n for n in range(6) if f"left/take{n}_left.mp4" not in tested)
    write_video(tmp_path / "v/left/new.mkv", moving_square("left", [0, 0, number], **SIZE), "ffv1")
    with pytest.raises(tbrnet.LeakError, match="as they are or as copies"):
        tbrnet.evaluate(model, tmp_path / "v", tmp_path / "e")
    assert not (tmp_path / "e").exists()


def test_evaluate_knows_the_models_people_in_new_videos(cli, shared_out, new_videos, tmp_path):
    words = ("--decoder", "temporal", "--group-by", r"take\d", "--folds", 2)
    cli("train-decoder", shared_out / "features.zarr", tmp_path / "run", *words)
    cli("report", tmp_path / "run")
    assert "<td>take3</td><td>3</td>" in (tmp_path / "run/report.html").read_text()
    call = ("evaluate", tmp_path / "run", new_videos, tmp_path / "e")
    assert "only group names (take0, take1)" in cli(*call, status=1).stderr
    cli(*call, "--group-prefix", "elsewhere")
