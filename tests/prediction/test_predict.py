import json
import shutil

import numpy as np
import pytest
from synthetic import moving_square, write_video

import tbrnet
from tbrnet.prediction import saliency

DEFAULT = "bilstm-attention-shortcut"


def test_predict_agrees_with_the_run_without_its_store(cli, shared_out, shared_videos, tmp_path):
    run = shutil.copytree(shared_out / "run", tmp_path / "elsewhere")
    for decoder in ("selected", DEFAULT, f"{DEFAULT}+probe", "linear"):
        words = () if decoder == "selected" else ("--decoder", decoder)
        rows = [r for r in tbrnet.read_csv(run / "predictions.csv") if r["decoder"] == decoder]
        paths = [shared_videos / row["video"] for row in rows]
        answers = json.loads(cli("predict", run, *paths, "--json", *words).stdout)
        assert {tuple(answer) for answer in answers} == {("video", "label", "scores", "unfamiliar")}
        for row, answer in zip(rows, answers, strict=True):
            assert answer["label"] == row["predicted"]
            assert answer["scores"][row["predicted"]] == pytest.approx(
                float(row["probability"]), abs=2e-4
            )


def test_predict_goes_on_after_a_bad_video(cli, shared_out, shared_videos, tmp_path):
    paths = tmp_path / "gone.mp4", shared_videos / "up/take0_up.mp4"
    result = cli("predict", shared_out / "run", *paths, status=1)
    assert "gone.mp4: the file is missing" in result.stderr
    assert "take0_up.mp4: up" in result.stdout


def test_the_timeline_finds_where_the_action_changes(shared_out, tmp_path):
    motions = ["left"] * 3 + ["up"] * 3
    frames = [f for i, m in enumerate(motions) for f in moving_square(m, [9, i], 16, 60, 80)]
    video = write_video(tmp_path / "$x^$.mp4", frames)
    (answer,) = tbrnet.predict(
        shared_out / "run", video, timeline=True, out=tmp_path, decoder="linear"
    )
    rows = tbrnet.read_csv(tmp_path / "$x^$.timeline.csv")
    assert list(rows[0]) == ["start", "end", "label", "score"]
    assert (answer.intervals[0].start, answer.intervals[-1].end) == (0, pytest.approx(96 / 25))
    right = [
        part.label == motions[int(t * 25 / 16)]
        for t in np.arange(96) / 25 + 0.02
        for part in answer.intervals
        if part.start <= t < part.end
    ]
    assert len(right) == 96 and np.mean(right) > 0.7
    assert answer.files[1].read_bytes().startswith(b"\x89PNG")


def test_pictures_replace_only_our_own(shared_out, shared_videos, tmp_path):
    video = shared_videos / "up/take0_up.mp4"
    for _ in range(2):
        (answer,) = tbrnet.predict(shared_out / "run", video, saliency=True, out=tmp_path)
    assert answer.files[0].read_bytes().startswith(b"\x89PNG")
    (tmp_path / "take0_up.timeline.csv").write_text("start,end,label,score\n")
    with pytest.raises(tbrnet.UserError, match="did not make it"):
        tbrnet.predict(shared_out / "run", video, timeline=True, out=tmp_path)


def test_saliency_has_a_gradient_when_several_splits_agree(
    shared_out, shared_videos, tmp_path, monkeypatch
):
    drawn, training = [], tbrnet.DecoderTraining(decoder="linear")
    monkeypatch.setattr(saliency, "_draw", lambda *arguments: drawn.extend(arguments[2].values()))
    run = tbrnet.train_decoder(shared_out / "features.zarr", tmp_path / "run", training=training)
    video = shared_videos / "up/take0_up.mp4"
    tbrnet.predict(run, video, decoder="linear", saliency=True, out=tmp_path)
    assert len(drawn) == 2 and all(gradient.abs().max() > 1e-3 for gradient in drawn)
