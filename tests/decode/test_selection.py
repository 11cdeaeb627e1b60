import numpy as np
import pytest
from synthetic import write_store

import tbrnet
from tbrnet import DecoderTraining, Protocol, Running

BASELINES_ONLY = {"training": DecoderTraining(decoder="temporal"), "running": Running(seeds=1)}


def noisy(path, count, signal, wrong=()):
    random, labels = np.random.default_rng(0), np.arange(count) % 4
    features = signal * random.normal(size=(4, 1, 30))[labels] + random.normal(size=(count, 3, 30))
    labels[list(wrong)] = (labels[list(wrong)] + 1) % 4
    return write_store(path, features, ["abcd"[label] for label in labels])


def test_a_lucky_row_does_not_unseat_the_temporal_decoder(tmp_path):
    store = noisy(tmp_path / "s", 60, 0)
    training = DecoderTraining(preset="tiny", epochs=2)
    run = tbrnet.ablate(store, tmp_path / "run", training=training, running=Running(seeds=1))
    best = run.results.loc[run.results.groupby("split")["val_top1"].idxmax(), "model"]
    assert run.manifest.selected.count("temporal") >= 4 > (best == "temporal").sum()


def test_a_row_that_is_clearly_better_is_selected(tmp_path):
    random = np.random.default_rng(0)
    signs = random.choice([-1, 1], (400, 1, 2))
    labels = ["ab"[int(a == b)] for a, b in signs[:, 0]]  # which no linear model can tell
    store = write_store(tmp_path / "s", signs + 0.2 * random.normal(size=(400, 3, 2)), labels)
    training = DecoderTraining(preset="tiny", add_probe=False)
    run = tbrnet.train_decoder(
        store,
        tmp_path / "run",
        training=training,
        protocol=Protocol(split=1, ungrouped=True),
        running=Running(seeds=1),
    )
    top1 = run.results.set_index("decoder")["top1"]
    assert top1["selected"] > 95 and top1["temporal"] < 75


@pytest.mark.parametrize("signal", [0, 0.15, 0.25])
def test_the_answer_is_as_often_right_as_it_says(tmp_path, signal):
    run = tbrnet.train_decoder(noisy(tmp_path / "s", 400, signal), tmp_path / "r", **BASELINES_ONLY)
    answers = run.predictions.query("decoder == 'selected'")
    right = (answers["predicted"] == answers["label"]).mean()
    assert answers["probability"].mean() == pytest.approx(right, abs=0.06)


@pytest.mark.parametrize("split", [None, 1])
def test_wrong_labels_lead_the_review_in_the_training_part_too(tmp_path, split):
    wrong = range(3, 200, 25)
    store = noisy(tmp_path / "s", 200, 0.6, wrong)
    tbrnet.train_decoder(store, tmp_path / "r", protocol=Protocol(split=split), **BASELINES_ONLY)
    review = tbrnet.read_csv(tmp_path / "r/review.csv")
    assert len(review) == 200
    assert {int(row["video"][2:]) for row in review[:8]} == set(wrong)


def test_a_clip_of_no_class_is_unfamiliar_though_it_lies_among_the_others(tmp_path):
    random, labels = np.random.default_rng(0), np.arange(240) % 4
    features = random.normal(size=(240, 1, 30)) + 0.3 * random.normal(size=(240, 3, 30))
    features[:, :, :4] *= 0.2
    features[np.arange(200), :, labels[:200]] += 3
    names = ["abcd"[label] for label in labels[:200]] + [""] * 40
    store = write_store(tmp_path / "s", features, names)
    protocol = Protocol(split=1, ungrouped=True)
    run = tbrnet.train_decoder(store, tmp_path / "r", protocol=protocol, **BASELINES_ONLY)
    flags = {answer.video: answer.unfamiliar for answer in tbrnet.predict(run, store)}
    assert np.mean([flag for name, flag in flags.items() if name.startswith("/")]) > 0.9
    assert np.mean([flags[name] for name in run.manifest.splits[0].videos]) < 0.15
