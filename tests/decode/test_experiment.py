from dataclasses import replace

import numpy as np
import pytest
import torch
from synthetic import write_store

import tbrnet
from tbrnet import DecoderTraining, Protocol, Running
from tbrnet.decode import experiment
from tbrnet.decode.data.inputs import Selection
from tbrnet.decode.preparation import Preparation
from tbrnet.decode.settings import TABLE_4
from tbrnet.features.runs.run import BASELINES, TABLES
from tbrnet.features.runs.writer import RunWriter
from tbrnet.features.store.writer import Writer

ONE = {"protocol": Protocol(split=1), "running": Running(seeds=1)}
TINY = DecoderTraining(preset="tiny")
ALONE = DecoderTraining(preset="tiny", add_probe=False)
WORDS = ("--preset", "tiny", "--split", 1, "--seeds", 1)


def top1(run):
    return {line.name: line.top1 for line in tbrnet.summarise([run], run.folder).lines}


def test_order_alone_is_learned_by_the_decoder_and_not_by_the_probe(tmp_path):
    random = np.random.default_rng(0)
    rising = np.linspace(-1, 1, 12)[:, None] * random.normal(size=32) + random.normal(
        size=(150, 12, 32)
    )
    features = np.concatenate([rising[:75], rising[75:, ::-1]])
    store = write_store(tmp_path / "s", features, ["there"] * 75 + ["back"] * 75)
    scores = top1(
        tbrnet.train_decoder(
            store, tmp_path / "run", protocol=Protocol(folds=2), running=Running(seeds=1)
        )
    )
    assert scores["bilstm-attention-shortcut"] > 95 and scores["linear"] < 65


def test_table_4_projects_once_a_split_and_resumes(store, tmp_path, monkeypatch):
    real_put, real_projected, puts, projections = RunWriter.put, Preparation.projected, [], []

    def put(writer, key, trial, weights):
        if trial and len(puts) == 5:
            puts.append("killed")
            raise KeyboardInterrupt
        real_put(writer, key, trial, weights)
        puts.extend([key] if trial else [])

    settings = {"training": replace(ALONE, retrain=False), **ONE}
    monkeypatch.setattr(
        Preparation, "projected", lambda *a, **k: projections.append(1) or real_projected(*a, **k)
    )
    whole = tbrnet.ablate(store, tmp_path / "whole", **settings)
    assert len(projections) == 1
    assert (
        list(top1(whole)) == ["selected", *TABLE_4, "temporal", "linear"]
        and min(top1(whole).values()) > 90
    )
    monkeypatch.setattr(RunWriter, "put", put)
    with pytest.raises(KeyboardInterrupt):
        tbrnet.ablate(store, tmp_path / "run", **settings)
    for _ in range(2):
        tbrnet.ablate(store, tmp_path / "run", **settings)
    assert len(puts) == len(set(puts)) == 9 + 1
    assert (tmp_path / "run/predictions.csv").read_bytes() == (
        tmp_path / "whole/predictions.csv"
    ).read_bytes()


def test_test_videos_shape_nothing(store, tmp_path):
    first = tbrnet.train_decoder(store, tmp_path / "first", training=TINY, **ONE)
    with Writer.open(store) as writer:
        rows = [writer.rows()[name] for name in first.manifest.splits[0].videos]
        writer.put(rows, {"features": np.full((len(rows), 6, 20), 99)})
    second = tbrnet.train_decoder(store, tmp_path / "second", training=TINY, **ONE)
    keys = [path.stem for path in first.folder.glob("cells/*")]
    assert len(keys) == 6 and top1(first) != top1(second)
    np.testing.assert_equal(list(map(first.weights, keys)), list(map(second.weights, keys)))


def test_a_run_grows_freely_and_shrinks_only_when_asked(cli, store, tmp_path):
    call = ("train-decoder", store, tmp_path / "run", "--preset", "tiny", "--split", 1)
    cli(*call, "--seeds", 1)
    cli(*call, "--seeds", 2)
    before = (tmp_path / "run/results.csv").read_text()
    assert "2 seeds" in cli(*call, "--seeds", 1, status=1).stderr
    assert "hidden 16" in cli(*call, "--seeds", 2, "--hidden", 4, status=1).stderr
    assert (tmp_path / "run/results.csv").read_text() == before
    cli(*call, "--seeds", 1, "--hidden", 4, "--overwrite")
    assert len(tbrnet.read_csv(tmp_path / "run/results.csv")) == 5
    cli("inspect", tmp_path / "run", "--verify")
    assert "not empty" in cli("train-decoder", store, tmp_path, "--overwrite", status=1).stderr


def test_sweeps_from_options_and_toml(cli, store, tmp_path):
    (tmp_path / "sweep.toml").write_text('\ufeffsegments = [2, 6]\r\ndecoder = "lstm"\r\n')
    cli(
        "ablate",
        store,
        tmp_path / "run",
        "--sweep",
        tmp_path / "sweep.toml",
        "--layers",
        "motion,appearance+motion",
        *WORDS,
    )
    names = [row["decoder"] for row in tbrnet.read_csv(tmp_path / "run/results.csv")]
    assert len(names) == 17 and "lstm layers=motion pool_segments=2" in names
    for text, cause in (("hidden = ['big']", "whole number"), ("hiden = [1]", "Can't sweep hiden")):
        (tmp_path / "sweep.toml").write_text(text)
        assert (
            cause
            in cli(
                "ablate", store, tmp_path / "r", "--sweep", tmp_path / "sweep.toml", status=2
            ).stderr
        )


def test_the_winner_is_chosen_on_validation(store, tmp_path):
    run = tbrnet.ablate(
        store, tmp_path / "run", sweep={"learning_rate": [1e-9, 1e-2]}, training=ALONE, **ONE
    )
    assert top1(run)["selected"] > 90 > top1(run)["bilstm-attention-shortcut learning_rate=1e-09"]


def test_each_split_selects_by_its_own_validation_videos(tmp_path):
    random, labels = np.random.default_rng(0), list("ab" * 30)
    stores = [
        write_store(tmp_path / f"{k}", random.normal(size=(60, 1, 4)), labels) for k in range(6)
    ]
    sweep = {"decoder": ["linear"], "stores": list("123456")}
    run = tbrnet.ablate(stores, tmp_path / "run", sweep=sweep, running=Running(seeds=1))
    results = tbrnet.read_csv(run.folder / "results.csv")
    assert len({row["model"] for row in results[:5]}) > 1
    for answer in results[:5]:
        rivals = {r["decoder"]: r for r in results[5:] if r["split"] == answer["split"]}
        assert rivals[answer["model"]] | {"decoder": "selected"} == answer


@pytest.mark.parametrize("width", [0, 8])
def test_a_row_is_the_decoder_alone_and_its_blend_is_another(store, tmp_path, width):
    training = replace(TINY, learning_rate=1e-9, width=width)
    run = tbrnet.train_decoder(store, tmp_path / "run", training=training, **ONE)
    scores, (split,) = top1(run), run.manifest.splits
    assert scores["bilstm-attention-shortcut"] < 70 < scores["bilstm-attention-shortcut+probe"]
    alone, both, _, probe = (np.log(run.trial(row, split, 0).scores) for row in run.manifest.rows)
    assert (2 * both - alone - probe).std(axis=1).max() < 1e-4


def test_the_record_gives_the_epochs_that_the_kept_weights_had(store, tmp_path):
    sweep = {"retrain": [True, False], "learning_rate": 0.3, "patience": 3, "epochs": 40}
    run = tbrnet.ablate(store, tmp_path / "run", sweep=sweep, training=ALONE, **ONE)
    again, once = (run.trial(row, run.manifest.splits[0], 0) for row in run.manifest.rows[:2])
    losses = once.curves["val_loss"]
    assert once.chosen["epochs"] == np.argmin(losses) + 1 < len(losses) == again.chosen["epochs"]


def test_damage_to_a_run_is_found_and_mended(cli, store, tmp_path):
    call = ("train-decoder", store, tmp_path / "run", *WORDS)
    cli(*call)
    files = [
        *tmp_path.glob("run/cells/*"),
        *(tmp_path / "run" / name for name in ("thumbnails.json", "learned.json", *TABLES)),
    ]
    for file in files:
        whole = file.read_bytes()
        zeroed = whole[:-40] + bytes(20) + whole[-20:]
        file.write_bytes(zeroed if file.suffix == ".safetensors" else whole[: -1 - len(whole) // 2])
        assert file.name in cli("inspect", tmp_path / "run", "--verify", status=1).stderr
        cli(*call)
        cli("inspect", tmp_path / "run", "--verify")
    assert len(files) == 10


def test_an_edited_module_is_trained_anew_and_nothing_is_lost(store, tmp_path):
    def scored(factor):
        names = {"torch": torch}
        body = f"def forward(self, x): return super().forward(x.mean(1) * {factor})"
        exec(f"class Own(torch.nn.Linear):\n {body}", names)
        settings = {"sweep": {"decoder": []}, "training": ALONE, "modules": {"own": names["Own"]}}
        return top1(tbrnet.ablate(store, tmp_path / "run", **settings, **ONE))["own"]

    assert scored(1) > 80
    first = set(tmp_path.glob("run/cells/*"))
    assert scored(0) < 50
    assert first < set(tmp_path.glob("run/cells/*"))


def test_a_users_module_joins_the_table(store, tmp_path):
    class Peak(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x.amax(dim=1))

    training = DecoderTraining(preset="tiny", learning_rate=0.1)
    run = tbrnet.ablate(
        store,
        tmp_path / "run",
        sweep={"decoder": ["mean"]},
        modules={"peak": Peak},
        training=training,
        **ONE,
    )
    assert list(top1(run)) == ["selected", "mean", "mean+probe", "peak", "peak+probe", *BASELINES]
    assert top1(run)["peak"] > 80


def test_stores_are_compared_and_joined(tmp_path):
    random, labels = np.random.default_rng(0), np.arange(200) % 4
    stores = [
        write_store(
            tmp_path / name,
            bit[:, None, None] + random.normal(size=(200, segments, 8)),
            list(map(str, labels)),
        )
        for name, bit, segments in (("high", labels // 2, 4), ("low", labels % 2, 6))
    ]
    scores = top1(tbrnet.ablate(stores, tmp_path / "run", training=TINY, **ONE))
    assert max(scores["linear stores=1"], scores["linear stores=2"]) < 70
    assert min(scores["linear stores=1+2"], scores["bilstm-attention-shortcut stores=1+2"]) > 90
    fewer = write_store(tmp_path / "fewer", np.ones((4, 1, 2)), list("0123"))
    with pytest.raises(tbrnet.UserError, match="same videos"):
        tbrnet.train_decoder([stores[0], fewer], tmp_path / "r")


def test_joined_stores_share_what_either_knows_of_splits_and_groups(tmp_path):
    def made(name, **known):
        store = write_store(tmp_path / name, np.ones((12, 1, 2)), list("ab" * 6))
        with Writer.open(store) as writer:
            writer.update(
                [
                    replace(v, **known) if i < 4 else replace(v, part="train" * bool(known))
                    for i, v in enumerate(writer.videos)
                ]
            )
        return store

    bare, split = made("bare"), made("split", part="test")
    for stores in ([bare, split], [split, bare]):
        (task,) = experiment.tasks_for(stores, Protocol())
        assert len(task.split.test) == 4
    with pytest.raises(tbrnet.UserError, match="part is 'test' in one store and 'val' in another"):
        experiment.tasks_for([split, made("other", part="val")], Protocol())


def test_a_stream_of_noise_is_weighed_down(tmp_path):
    random, labels = np.random.default_rng(0), np.arange(480) % 3
    features = random.normal(size=(480, 1, 1000))
    features[..., :500] += 0.15 * random.normal(size=(3, 1, 500))[labels]
    (task,) = experiment.tasks_for(
        [write_store(tmp_path / "s", features, list(map(str, labels)))], Protocol(split=1)
    )
    selection = Selection.of(task.inputs.stores, TINY)
    with Preparation(task.inputs, selection, task.plan, task.split) as preparation:
        appearance, motion = preparation.balanced[1]
    assert motion < appearance == 1


def test_a_final_run_gives_no_score(cli, store, tmp_path):
    assert (
        "top-1"
        not in cli("train-decoder", store, tmp_path / "run", "--final", "--preset", "tiny").stdout
    )
    assert {row["top1"] for row in tbrnet.read_csv(tmp_path / "run/results.csv")} == {""}
    cli("report", tmp_path / "run")


def test_the_paper_preset_runs_or_says_why_not(cli, store, tmp_path, monkeypatch):
    words = ("--preset", "paper", "--epochs", 2, "--split", 1, "--seeds", 1)
    cli("train-decoder", store, tmp_path / "run", *words)
    monkeypatch.setattr(experiment, "free_bytes", lambda _: 1000)
    assert "GiB free" in cli("train-decoder", store, tmp_path / "large", *words, status=1).stderr
    assert not (tmp_path / "large").exists()
