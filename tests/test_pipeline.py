import shutil
from dataclasses import replace

import pytest
from precision import cosines
from synthetic import moving_square, write_video

import tbrnet
from tbrnet.features.store.store import Store

DEFAULT = "bilstm-attention-shortcut"
QUICK = ("--preset", "tiny", "--segments", 2, "--seeds", 1, "--folds", 2)


def test_run_learns_motion_and_leaves_its_files(shared_out):
    rows = tbrnet.read_csv(shared_out / "run/results.csv")
    assert [row["decoder"] for row in rows] == [
        "selected",
        DEFAULT,
        f"{DEFAULT}+probe",
        "temporal",
        "linear",
    ]
    assert {row["encoder"] for row in rows} == {"tiny"}
    assert all(float(row["top1"]) > 80 for row in rows)
    assert sum(int(rows[0][f"n_{part}"]) for part in ("train", "val", "test")) == 18
    assert "Confusion matrix" in (shared_out / "report.html").read_text()


def test_every_stage_runs_on_the_device(shared_videos, tmp_path, device):
    on = {"hardware": tbrnet.Hardware(device=device)}
    split = {"protocol": tbrnet.Protocol(folds=3, split=1)}
    encoder, store, run = (tmp_path / name for name in ("encoder", "store", "run"))
    reading = tbrnet.Reading(segments=2)
    training = tbrnet.EncoderTraining(preset="tiny", epochs=2)
    tbrnet.train_encoder(shared_videos, encoder, reading=reading, training=training, **split, **on)
    tbrnet.extract_features(shared_videos, store, encoder=encoder, **on)
    cpu = tbrnet.Hardware(device="cpu")
    tbrnet.extract_features(shared_videos, tmp_path / "cpu", encoder=encoder, hardware=cpu)
    assert cosines(store, tmp_path / "cpu").min() > 0.999
    tbrnet.train_decoder(
        store,
        run,
        training=tbrnet.DecoderTraining(preset="tiny"),
        running=tbrnet.Running(seeds=1, device=device),
        **split,
    )
    row = tbrnet.read_csv(run / "predictions.csv")[0]
    (answer,) = tbrnet.predict(run, shared_videos / row["video"], **on)
    assert answer.scores[row["predicted"]] == pytest.approx(float(row["probability"]), abs=0.01)


def test_a_bad_video_is_named_counted_and_sets_the_status(cli, videos, tmp_path):
    (videos / "up/notes.mp4").write_text("not a video at all")
    for _ in range(2):
        result = cli("run", videos, tmp_path / "out", *QUICK, status=1)
        assert "up/notes.mp4: it is not a video" in result.stderr
        assert "failed videos" in result.stdout
    assert tbrnet.inspect(tmp_path / "out/features.zarr")["done"] == 18
    assert list(tbrnet.Run(tmp_path / "out/run").failed) == ["up/notes.mp4"]


def test_classes_are_checked_before_any_extraction(cli, videos, tmp_path):
    write_video(videos / "alone/only.mp4", moving_square("up", 0, 4))
    assert "'alone'" in cli("run", videos, tmp_path / "out", *QUICK, status=1).stderr
    assert not (tmp_path / "out/features.zarr/features").exists()


@pytest.mark.parametrize(
    "words",
    [
        ("--folds", 1),
        ("--decoder", "gru"),
        ("--encoder", "vgg"),
        ("--region", "1,2"),
        ("--init", "none"),
    ],
)
def test_a_wrong_call_has_status_2(cli, shared_videos, tmp_path, words):
    assert (
        words[0].strip("-") in cli("run", shared_videos, tmp_path, *words, status=2).stderr.lower()
    )


def test_a_test_encoder_is_never_kept_by_accident(cli, shared_out, shared_videos, tmp_path):
    out = shutil.copytree(shared_out, tmp_path / "out")
    call = ("run", shared_videos, out, "--overwrite", "--decoder", "linear")
    assert "--encoder tiny" in cli(*call, status=1).stderr
    assert "The encoder tiny has random weights" in cli(*call, "--encoder", "tiny").stdout


def test_the_paper_preset_reads_as_the_paper_does(cli, shared_videos, tmp_path):
    words = ("--encoder", "tiny", "--segments", 1, "--epochs", 1, "--split", 1, "--seeds", 1)
    cli("run", shared_videos, tmp_path, "--preset", "paper", *words)
    recipe = tbrnet.inspect(tmp_path / "features.zarr")["recipe"]
    assert [recipe[name] for name in ("flow", "framing", "spacing")] == ["tvl1", "paper", "even"]


def test_splits_that_select_other_layers_predict_together(shared_out, shared_videos, tmp_path):
    sweep = {"decoder": "linear", "layers": ["motion", "appearance+motion"], "segments": [2, 4]}
    run = tbrnet.ablate(
        shared_out / "features.zarr",
        tmp_path / "run",
        sweep=sweep,
        protocol=tbrnet.Protocol(folds=2),
    )
    names = [run.manifest.rows[index].name for index in (0, -1)]
    run = tbrnet.Run(run.folder, replace(run.manifest, selected=names))
    for timeline in (False, True):
        (answer,) = tbrnet.predict(
            run, shared_videos / "up/take0_up.mp4", timeline=timeline, out=tmp_path
        )
        assert answer.label == "up"


WHOLE_PROTOCOL = """
summary = tbrnet.run(
    *arguments,
    reading=tbrnet.Reading(segments=2),
    protocol=tbrnet.Protocol(folds=2, split=1),
    training=tbrnet.DecoderTraining(decoder="linear"),
    train_encoder=tbrnet.EncoderTraining(preset="tiny", epochs=1, draws=1),
)
assert summary.lines[0].encoder == "trained tiny"
"""


def test_several_processes_run_the_whole_protocol(shared_videos, tmp_path, two_ranks):
    assert two_ranks(WHOLE_PROTOCOL, shared_videos, tmp_path / "out") == [0, 0]
    assert tbrnet.inspect(tmp_path / "out/split-1/features.zarr")["done"] == 18


def test_run_keeps_somebody_elses_report(cli, shared_videos, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    cli("run", shared_videos, tmp_path, *QUICK, status=1)
    assert (tmp_path / "report.html").read_text() == "mine"


def test_only_a_store_may_be_an_address(cli, shared_out, shared_videos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store, run, far = shared_out / "features.zarr", shared_out / "run", "s3://bucket/x"
    for words in (
        *((command, store, far) for command in ("export", "train-decoder", "ablate")),
        *((command, shared_videos, far) for command in ("run", "train-encoder")),
        ("import", far, "store"),
        ("report", run, "--out", far),
        ("predict", run, shared_videos, "--saliency", "--out", far),
    ):
        assert "must be a local path" in cli(*words, status=2).stderr
    assert not list(tmp_path.iterdir())


def test_the_whole_protocol_trains_an_encoder_for_each_split(cli, shared_videos, tmp_path):
    out = tmp_path / "out"
    call = ("run", shared_videos, out, *QUICK, "--train-encoder", "--encoder-epochs")
    cli(*call, 1)
    stores = [Store(out / f"split-{number}/features.zarr").header for number in (1, 2)]
    assert [header.provenance[0].split for header in stores] == [1, 2]
    assert stores[0].fingerprint != stores[1].fingerprint
    predicted = tbrnet.read_csv(out / "run/predictions.csv")
    assert len({row["video"] for row in predicted}) == 18

    written = {p: p.stat().st_mtime_ns for p in out.rglob("*.safetensors")}
    cli(*call, 1)
    assert written == {p: p.stat().st_mtime_ns for p in out.rglob("*.safetensors")}
    assert "--overwrite" in cli(*call, 2, status=1).stderr
    cli(*call, 2, "--overwrite")
    assert Store(out / "split-1/features.zarr").header.fingerprint != stores[0].fingerprint

    video, moved = shared_videos / "up/take0_up.mp4", tmp_path / "moved"
    before = cli("predict", out / "run", video, "--json").stdout
    (out / "split-2/encoder").rename(moved)
    assert "--encoder" in cli("predict", out / "run", video, status=1).stderr
    assert cli("predict", out / "run", video, "--json", "--encoder", moved).stdout == before
