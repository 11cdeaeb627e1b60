import shutil
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from synthetic import moving_square, write_video, write_videos

import tbrnet
from tbrnet import EncoderTraining, LeakError, Protocol, Reading
from tbrnet.extract.models.stinp import Stinp, StinpConfig
from tbrnet.extract.training.checkpoint import Checkpoint
from tbrnet.extract.training.data import training_draws
from tbrnet.extract.training.learner import Learner
from tbrnet.extract.training.recipe import recipe_for
from tbrnet.extract.training.teacher import Teacher
from tbrnet.extract.video.readers import Readers
from tbrnet.extract.weights import catalog, hub
from tbrnet.features.dataset import identity
from tbrnet.features.dataset.listing import list_videos
from tbrnet.features.protocol.planning import Planner
from tbrnet.features.runtime.errors import VideoError
from tbrnet.features.store.encoder_folder import EncoderManifest

TINY = EncoderTraining(preset="tiny", epochs=2, draws=2, batch_size=8)
BY_TAKE = Protocol(group_by=r"take\d", folds=3)
DECODER = {"training": tbrnet.DecoderTraining(decoder="linear"), "running": tbrnet.Running(seeds=1)}


def train(videos, folder, protocol=BY_TAKE, encoder=None, flow=None, **changes):
    settings = {"training": replace(TINY, **changes), "reading": Reading(segments=2, flow=flow)}
    return tbrnet.train_encoder(videos, folder, encoder=encoder, protocol=protocol, **settings)


def weights(folder):
    return load_file(folder / "weights.safetensors")


def others_features(videos, store):
    """Import features that know their videos by name alone."""
    random, folder = np.random.default_rng(0), store.with_name("npy")
    for path in videos.rglob("*.mp4"):
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        np.save(folder / path.parent.name / path.stem, random.normal(size=(2, 5)))
    return tbrnet.import_features(folder, store).store


@pytest.fixture(scope="module")
def trained(shared_videos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    train(shared_videos, folder)
    return folder


def test_training_learns_and_the_folder_is_a_run(cli, shared_videos, tmp_path):
    run = train(shared_videos, tmp_path, Protocol(folds=3), epochs=12)
    cell = run.trial(run.manifest.rows[0], run.manifest.splits[0], 0)
    assert cell.curves["train_loss"][-1] < 0.85 * cell.curves["train_loss"][0]
    rows = tbrnet.read_csv(tmp_path / "results.csv")
    assert [row["decoder"] for row in rows] == ["fused", "appearance", "motion"]
    assert tbrnet.inspect(tmp_path)["training"]["recipe"]["epochs"] == 12
    assert "fused" in cli("report", tmp_path).stdout


def test_a_killed_training_resumes_to_the_same_weights(
    trained, shared_videos, tmp_path, monkeypatch
):
    real = Checkpoint.save

    def save_then_die(*arguments):
        real(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "save", save_then_die)
        train(shared_videos, tmp_path)
    with pytest.raises(tbrnet.UserError, match="--overwrite"):
        train(shared_videos, tmp_path, epochs=3)
    saves = []
    monkeypatch.setattr(Checkpoint, "save", lambda *_: saves.append(1))
    smaller = shutil.copytree(tmp_path, tmp_path.with_name(f"{tmp_path.name}-smaller"))
    train(shared_videos, tmp_path)
    assert len(saves) == 1
    torch.testing.assert_close(weights(tmp_path), weights(trained), rtol=0, atol=0)
    train(shared_videos, smaller, accumulate=2)  # as advised when memory runs out
    assert len(saves) == 2


def test_the_cache_changes_no_result_and_keeps_its_limit(
    trained, shared_videos, tmp_path, monkeypatch
):
    monkeypatch.setattr("tbrnet.extract.training.data.SPARE_BYTES", 0)  # the disk may be small
    train(shared_videos, tmp_path / "e", cache=tmp_path, cache_limit=0.001)
    assert 0 < sum(path.stat().st_size for path in tmp_path.rglob("clip-*")) <= 1e6
    torch.testing.assert_close(weights(tmp_path / "e"), weights(trained), rtol=0, atol=0)


def test_a_video_that_failed_is_tried_again(shared_videos, tmp_path, monkeypatch):
    real, slow = Readers.read, "up/take0_up.mp4"

    def read(readers, video, *rest):
        return VideoError("the reader hung") if video.name == slow else real(readers, video, *rest)

    settings = {"training": replace(TINY, epochs=1, cache=tmp_path), "protocol": BY_TAKE}
    with monkeypatch.context() as patch:
        patch.setattr(Readers, "read", read)
        assert list(tbrnet.train_encoder(shared_videos, tmp_path / "e", **settings).failed) == [
            slow
        ]
    assert not tbrnet.train_encoder(
        shared_videos, tmp_path / "e", overwrite=True, **settings
    ).failed


@pytest.mark.parametrize("name", ["weights.safetensors", "videos.json", "run.json", "encoder.json"])
def test_a_damaged_training_is_mended(trained, shared_videos, tmp_path, name):
    folder = shutil.copytree(trained, tmp_path / "e")
    (folder / name).write_bytes((folder / name).read_bytes()[:50])
    settings = {"training": TINY, "reading": Reading(segments=2), "protocol": BY_TAKE}
    tbrnet.train_encoder(shared_videos, folder, overwrite=True, **settings)
    torch.testing.assert_close(weights(folder), weights(trained), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "mirrored"),
    [({}, set()), ({"mirror": True}, {"up"}), ({"preset": "paper"}, {"up"})],
)
def test_training_mirrors_only_on_request_and_never_a_direction(shared_videos, changes, mirrored):
    plan = Planner(list_videos(shared_videos), Protocol()).plan()
    recipe = recipe_for(EncoderTraining(**changes), "res-c3d", True, "cpu")
    draws = [draw for batch in training_draws(plan, 2, recipe, 0) for draw in batch]
    assert {plan.videos[draw.video].label for draw in draws if draw.crop.flip} == mirrored


def test_nan_stops_with_the_last_good_weights(shared_videos, tmp_path):
    with pytest.raises(tbrnet.UserError, match=r"NaN.*--learning-rate"):
        train(shared_videos, tmp_path, learning_rate=1e12)
    assert all(x.isfinite().all() for x in weights(tmp_path).values())


WORKER = """
videos, folder, init = arguments
training = tbrnet.EncoderTraining(preset="tiny", epochs=2, draws=2, batch_size=8, init=init,
                                  learning_rate=1e-4)
tbrnet.train_encoder(videos, folder, training=training, hardware=tbrnet.Hardware(device="cpu"))
"""


def test_two_processes_and_accumulation_equal_one(trained, shared_videos, tmp_path, two_ranks):
    assert two_ranks(WORKER, shared_videos, tmp_path / "two", trained) == [0, 0]
    for name, accumulate in (("one", 1), ("pieces", 3)):
        train(
            shared_videos,
            tmp_path / name,
            Protocol(),
            init=trained,
            accumulate=accumulate,
            learning_rate=1e-4,
        )
    start, one, *others = (
        torch.cat([x.flatten() for x in weights(folder).values()])
        for folder in (trained, tmp_path / "one", tmp_path / "two", tmp_path / "pieces")
    )
    assert all((other - one).norm() < 0.02 * (one - start).norm() for other in others)


DIVERGING = """
import pathlib, time
from tbrnet.extract.weights import saved
videos, folder = arguments
save = saved.save
saved.save = lambda *arguments: (time.sleep(1), save(*arguments))
try:
    training = tbrnet.EncoderTraining(preset="tiny", draws=2, learning_rate=1e12)
    tbrnet.train_encoder(videos, folder, training=training, reading=tbrnet.Reading(segments=2))
except tbrnet.UserError:
    saved.load(pathlib.Path(folder))
else:
    sys.exit("it did not diverge")
"""


def test_after_a_nan_no_process_leaves_before_the_weights_are_kept(
    shared_videos, tmp_path, two_ranks
):
    assert two_ranks(DIVERGING, shared_videos, tmp_path / "encoder") == [0, 0]


def test_frozen_stages_stay_as_they_were(trained, shared_videos, tmp_path):
    train(shared_videos, tmp_path, Protocol(), init=trained, frozen_stages=3)
    assert EncoderManifest.read(tmp_path).provenance[-1].group_by == BY_TAKE.group_by
    changed = {
        n.split(".")[1]
        for n, x in weights(tmp_path).items()
        if "stages" in n and not x.equal(weights(trained)[n])
    }
    assert changed == {"3", "4"}


def test_freezing_does_not_change_the_start(shared_videos, tmp_path, monkeypatch):
    """The gates start at nothing also in the stages that will not train."""
    monkeypatch.setitem(catalog.TRAINABLE, "stinp-1", (Stinp, StinpConfig(depths="18", size=32)))
    save_file(timm.create_model("resnet18").state_dict(), tmp_path / "resnet")
    monkeypatch.setattr(hub, "weights_file", lambda _: tmp_path / "resnet")
    train(shared_videos, tmp_path / "e", encoder="stinp-1", frozen_stages=5, epochs=1)
    assert not any(x.any() for name, x in weights(tmp_path / "e").items() if "gates" in name)


def test_a_finished_training_reads_no_video(trained, shared_videos, monkeypatch):
    monkeypatch.setattr(identity, "file_hash", None)
    monkeypatch.setattr(Readers, "read", None)
    assert train(shared_videos, trained, cache_limit=0).manifest.finished


def test_a_trained_encoder_is_not_taken_for_its_name(trained, shared_videos, tmp_path, monkeypatch):
    tbrnet.extract_features(shared_videos / "up", tmp_path / "s", encoder=trained)
    with pytest.raises(tbrnet.UserError, match="weights is"):
        tbrnet.extract_features(shared_videos / "up", tmp_path / "s", encoder="tiny")
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "tiny").parent)
    with pytest.raises(tbrnet.OptionError, match=r"\./tiny"):
        tbrnet.extract_features(shared_videos, "other", encoder="tiny")
    tbrnet.export_features("s", "npy")
    np.save("npy/other.npy", np.load("npy/take0_up.mp4.npy"))  # which drops its record
    with pytest.raises(tbrnet.UserError, match="Restore the names"):
        tbrnet.import_features("npy", "back")


def test_the_decoder_takes_the_encoders_split_and_no_other(trained, videos, tmp_path):
    for path in list(videos.rglob("*.mp4")):  # nothing is known by name any more
        path.rename(path.with_name(f"{hash(path.name)}.mp4"))
    tbrnet.extract_features(videos, tmp_path / "s", encoder=trained)
    (ours,) = tbrnet.train_decoder(tmp_path / "s", tmp_path / "run", **DECODER).manifest.splits
    (theirs,) = tbrnet.Run(trained).manifest.splits
    assert (ours.n_train, ours.n_val, len(ours.videos)) == (theirs.n_train, theirs.n_val, 6)
    tbrnet.export_features(tmp_path / "s", tmp_path / "x.h5")
    tbrnet.import_features(tmp_path / "x.h5", tmp_path / "imported")
    others_features(videos, tmp_path / "foreign")
    for names in (["s"], ["imported"], ["foreign", "imported"], ["imported", "foreign"]):
        stores = [tmp_path / name for name in names]
        with pytest.raises(LeakError, match="were used"):
            tbrnet.train_decoder(stores, tmp_path / "r", protocol=Protocol(folds=2), **DECODER)


@pytest.mark.parametrize("link", ["init", "teacher"])
def test_the_guard_follows_a_chain(trained, shared_videos, tmp_path, link):
    with pytest.raises(LeakError, match="split 2"):
        train(shared_videos, tmp_path / "leaky", replace(BY_TAKE, split=2), **{link: trained})

    others = write_videos(
        tmp_path / "others", 3, ("up", "bounce"), 7, frames=8, height=60, width=80
    )
    train(others, tmp_path / "second", Protocol(final=True), epochs=1, **{link: trained})
    shutil.rmtree(others)
    tbrnet.extract_features(shared_videos, tmp_path / "s", encoder=tmp_path / "second")
    with pytest.raises(LeakError, match="Score --split 1"):
        tbrnet.train_decoder(
            tmp_path / "s", tmp_path / "r", protocol=replace(BY_TAKE, split=2), **DECODER
        )


def test_imported_features_can_teach(shared_videos, tmp_path):
    store = others_features(shared_videos, tmp_path / "foreign")
    assert train(shared_videos, tmp_path / "student", teacher=store, epochs=1).manifest.rows


def test_one_imported_row_never_stands_for_two_videos(videos, tmp_path):
    store = others_features(videos, tmp_path / "foreign")
    write_video(videos / "up/take0_up.mkv", moving_square("up", 99, frames=16, height=60, width=80))
    tbrnet.extract_features(videos, tmp_path / "own", encoder="tiny", reading=Reading(segments=2))
    ambiguous = r"Can't tell which of .*take0_up\.mkv, up/take0_up\.mp4"
    with pytest.raises(tbrnet.UserError, match=ambiguous):
        train(videos, tmp_path / "student", teacher=store, epochs=1)
    for stores in ([tmp_path / "own", store], [store, tmp_path / "own"]):
        with pytest.raises(tbrnet.UserError, match=ambiguous):
            tbrnet.train_decoder(stores, tmp_path / "run", **DECODER)


def test_a_teacher_keeps_a_store_for_each_set_of_videos(shared_videos, tmp_path):
    tutor, settings = Teacher("tiny"), (tmp_path, Reading(segments=1), tbrnet.Hardware())
    videos = identity.identify(list_videos(shared_videos))
    namesake = replace(videos[1], name=videos[0].name)
    assert tutor.extract(videos[:1], *settings) != tutor.extract([namesake], *settings)


def test_distillation_needs_no_label(shared_videos, shared_out, tmp_path):
    run = train(
        shared_videos / "up",
        tmp_path,
        Protocol(),
        teacher=shared_out / "features.zarr",
        epochs=8,
        patience=0,
    )
    losses = run.trial(run.manifest.rows[0], run.manifest.splits[0], 0).curves["train_loss"]
    assert losses[-1] < 0.9 * losses[0]
    assert tbrnet.inspect(tmp_path)["trained"][0].endswith("all its videos")


@pytest.mark.parametrize("name", ["stinp-2", "tiny"])
def test_the_paper_presets(shared_videos, tmp_path, monkeypatch, name):
    monkeypatch.setitem(
        catalog.TRAINABLE, "stinp-2", (Stinp, StinpConfig(version=2, depths="18", size=32))
    )
    run = train(
        shared_videos,
        tmp_path / "e",
        encoder=name,
        flow="dis-fast",
        preset="paper",
        init="none",
        epochs=1,
        draws=1,
    )
    streams = ["spatial", "temporal"] if name != "tiny" else ["appearance", "motion"]
    assert [row.name for row in run.manifest.rows] == ["fused", *streams]
    recipe = run.manifest.rows[0].settings
    assert (recipe["optimiser"], recipe["learning_rate"], recipe["dropout"]) == ("sgd", 0.01, 0.8)
    assert tbrnet.inspect(tmp_path / "e")["sampling"]["framing"] == "paper"
    gates = [x for key, x in weights(tmp_path / "e").items() if "gates" in key]
    assert len(gates) == 4 and all((x == 1).all() for x in gates)
    assert (
        tbrnet.extract_features(shared_videos / "up", tmp_path / "s", encoder=tmp_path / "e").added
        == 6
    )


def test_stinps_temporal_convolutions_take_small_steps():
    network = Stinp(StinpConfig(depths="18", size=32))
    recipe = recipe_for(EncoderTraining(learning_rate=0.1), "stinp", True, "cpu")
    groups = Learner(network, recipe, 2, 0).optimiser().param_groups
    rates = {weights: group["lr"] for group in groups for weights in group["params"]}
    for name, weights in network.named_parameters():
        assert rates[weights] == pytest.approx(0.001 if ".time." in name else 0.1)


def test_damaged_weights_are_refused(trained, shared_videos, tmp_path):
    file = shutil.copytree(trained, tmp_path / "e") / "weights.safetensors"
    data = file.read_bytes()
    file.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    assert tbrnet.inspect(file.parent, verify=True)["damaged"] == [file.name]
    with pytest.raises(tbrnet.UserError, match="damaged"):
        tbrnet.extract_features(shared_videos, tmp_path / "s", encoder=file.parent)
