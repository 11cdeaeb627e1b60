import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

import tbrnet
from tbrnet.features.protocol.leaks import TrainingProvenance
from tbrnet.features.runtime.files import replacing
from tbrnet.features.store import export_records
from tbrnet.features.store.store import Store
from tbrnet.features.store.writer import Writer


def by_name(path):
    store = Store(path)
    return {
        v.name: (v.label, v.group, v.content, store.read("features", [row]).tobytes())
        for row, v in enumerate(store.videos)
    }


@pytest.mark.parametrize("name", ["out.h5", "out"])
def test_export_then_import_gives_the_same_bits(cli, store, tmp_path, name):
    for _ in range(2):
        cli("export", store, tmp_path / name)
        cli("import", tmp_path / name, tmp_path / "back.zarr")
    assert by_name(tmp_path / "back.zarr") == by_name(store)


@pytest.mark.parametrize("name", ["mine.h5", "mine"])
def test_export_replaces_only_its_own_and_only_when_asked(store, shared_out, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(tbrnet.UserError, match="did not make it"):
        tbrnet.export_features(store, tmp_path / name, overwrite=True)
    (tmp_path / name).unlink()
    tbrnet.export_features(store, tmp_path / name)
    with pytest.raises(tbrnet.UserError, match="--overwrite"):
        tbrnet.export_features(shared_out / "features.zarr", tmp_path / name)
    tbrnet.export_features(shared_out / "features.zarr", tmp_path / name, overwrite=True)
    assert tbrnet.import_features(tmp_path / name, tmp_path / "back").added == 18


def test_unequal_lengths_are_averaged(cli, tmp_path):
    (tmp_path / "in/a").mkdir(parents=True)
    np.save(tmp_path / "in/a/long.npy", np.array([[0.0], [3], [9]]))
    np.save(tmp_path / "in/a/short.npy", np.array([[5.0]]))
    np.save(tmp_path / "in/a/void.npy", np.array([[np.nan]]))
    result = cli("import", tmp_path / "in", tmp_path / "s", "--segments", 2, status=1)
    assert (
        "Averaging 1 to 3 steps into 2" in result.stderr
        and "a/void: it is empty, NaN" in result.stderr
    )
    features = Store(tmp_path / "s").read("features", [0, 1])
    assert features.dtype == np.float64
    np.testing.assert_allclose(features[..., 0], [[1, 7], [5, 5]], rtol=1e-6)


def test_hdf5_from_other_tools(tmp_path):
    with h5py.File(tmp_path / "each.h5", "w") as file:
        file["run/x"], file["walk/y"] = np.ones((2, 4, 3), np.float32)
    with h5py.File(tmp_path / "table.h5", "w") as file:
        file["features"], file["video"], file["label"] = np.eye(2), [b"x", b"y"], [7, 8]
    for name, labels, shape in (("each", ["run", "walk"], (4, 3)), ("table", ["7", "8"], (1, 2))):
        tbrnet.import_features(tmp_path / f"{name}.h5", tmp_path / name)
        facts = tbrnet.inspect(tmp_path / name)
        assert (list(facts["classes"]), (facts["segments"], facts["width"])) == (labels, shape)
    with pytest.raises(tbrnet.UserError, match="other features"):
        tbrnet.import_features(tmp_path / "each.h5", tmp_path / "table")


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.array([print], object), "not a whole .npy file of numbers"),
        (np.zeros((1, 300_000), np.int8), "past the limit"),
        (np.zeros((2, 2, 2)), "step, width"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, array, cause):
    np.save(tmp_path / "x.npy", array)
    with pytest.raises(tbrnet.UserError, match=cause):
        tbrnet.import_features(tmp_path, tmp_path / "s")


def test_hdf5_that_points_at_another_file_is_refused(tmp_path):
    (tmp_path / "raw").write_bytes(bytes(8))
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_dataset("a/x", (1, 2), "f4", external=[(str(tmp_path / "raw"), 0, 8)])
    with pytest.raises(tbrnet.UserError, match="another file"):
        tbrnet.import_features(tmp_path / "x.h5", tmp_path / "s")


@pytest.mark.parametrize("name", ["out.h5", "out"])
def test_the_guards_records_travel(shared_out, tmp_path, name):
    source = Store(shared_out / "features.zarr")
    tbrnet.export_features(source.location.location, tmp_path / name)
    tbrnet.import_features(tmp_path / name, tmp_path / "back")
    back = Store(tmp_path / "back")
    assert back.has_perceptual_signatures and back.knows_files and not back.has_pictures
    assert (back.read("look", range(18)) == source.read("look", range(18))).all()
    known = [[(v.name, v.content, v.signature) for v in x.videos] for x in (source, back)]
    assert known[0] == known[1] and all(map(all, known[0]))


@pytest.fixture
def trained(store):
    """A store whose encoder has trained on every one of its videos."""
    with Writer.open(store) as writer:
        seen = TrainingProvenance(
            source="e", train=[f"file:{video.content}" for video in writer.videos]
        )
        writer.set_header(replace(writer.header, provenance=[seen]))
    return store


def assert_scoring_is_refused(part, tmp_path):
    assert tbrnet.import_features(part, tmp_path / "back").added == 40
    with pytest.raises(tbrnet.LeakError):
        tbrnet.train_decoder(tmp_path / "back", tmp_path / "run")


@pytest.mark.parametrize("rename", [False, True])
def test_part_of_a_folder_cannot_score_training_videos(trained, tmp_path, rename):
    tbrnet.export_features(trained, tmp_path / "x")
    for number, file in enumerate(sorted(tmp_path.glob("x/[ab]/*"))):
        name = f"{'pq'[number % 2]}/{number}.npy" if rename else file.relative_to(tmp_path / "x")
        (tmp_path / "part" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, tmp_path / "part" / name)
    assert (np.load(file) == Store(trained).read("features", [58])[0]).all()
    assert_scoring_is_refused(tmp_path / "part", tmp_path)
    assert set(tbrnet.inspect(tmp_path / "back")["classes"]) == set("pq" if rename else "ab")


def test_a_long_training_is_pointed_to(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(export_records, "INLINE_BYTES", 10)
    tbrnet.export_features(trained, tmp_path / "x")
    for label in "ab":
        shutil.copytree(tmp_path / "x" / label, tmp_path / "part" / label)
    with pytest.raises(tbrnet.UserError, match=r"export\.json.*Copy that file"):
        tbrnet.import_features(tmp_path / "part", tmp_path / "back")
    shutil.copy(tmp_path / "x/export.json", tmp_path / "part")
    assert_scoring_is_refused(tmp_path / "part", tmp_path)


def test_part_of_an_hdf5_file_cannot_score_training_videos(trained, tmp_path):
    tbrnet.export_features(trained, tmp_path / "x.h5")
    with h5py.File(tmp_path / "x.h5") as whole, h5py.File(tmp_path / "part.h5", "w") as part:
        for name in ("features", "video", "label"):
            part[name] = whole[name][:40]
            part[name].attrs.update(whole[name].attrs)
    assert_scoring_is_refused(tmp_path / "part.h5", tmp_path)


def test_files_of_two_stores_are_not_mixed(store, tmp_path):
    tbrnet.export_features(store, tmp_path / "x")
    tbrnet.import_features(tmp_path / "x", tmp_path / "other")
    tbrnet.export_features(tmp_path / "other", tmp_path / "y")
    shutil.copy(tmp_path / "y/a/000000.npy", tmp_path / "x/a")
    with pytest.raises(tbrnet.UserError, match="mixes files"):
        tbrnet.import_features(tmp_path / "x", tmp_path / "back")


def imported(values, tmp_path):
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["features"], file["video"] = values, [f"c/{i}" for i in range(len(values))]
    return tbrnet.import_features(tmp_path / "x.h5", tmp_path / "s")


@pytest.mark.parametrize(
    ("scale", "where", "names"),
    [(1, np.s_[5], [5]), (1, np.s_[5, 0, 0], [5]), (40, np.s_[3:9, 2], range(3, 9))],
)
def test_a_filler_fails_its_video(tmp_path, scale, where, names):
    values = scale * np.random.default_rng(0).normal(size=(60, 6, 20))
    values[where] = -9999
    failed = imported(values, tmp_path).failed
    assert list(failed) == [f"c/{i}" for i in names] and "-9999" in failed["c/5"]


@pytest.mark.parametrize(
    "make",
    [
        lambda r: 1e9 * r.normal(size=(60, 6, 20)),
        lambda r: r.standard_cauchy((60, 6, 20)),
        lambda r: 500.0 * (r.random((60, 6, 20)) < 0.002),  # most videos are all zeros
        lambda r: r.random((60, 6, 20)) * np.where(np.arange(60) < 6, 1e4, 1)[:, None, None],
    ],
)
def test_honest_values_are_kept(tmp_path, make):
    assert imported(make(np.random.default_rng(0)), tmp_path).added == 60


def test_two_writers_of_one_file_both_finish(tmp_path):
    with replacing(tmp_path / "x") as first:
        first.write_text("first")
        with replacing(tmp_path / "x") as second:
            second.write_text("second")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["first"]


def test_a_suffix_of_another_format_is_refused(cli, store, tmp_path):
    assert "not as .onnx" in cli("export", store, tmp_path / "model.onnx", status=2).stderr
    assert not (tmp_path / "model.onnx").exists()
    assert tbrnet.export_features(store, tmp_path / "features.v2") == 60


def command(setup, *words):
    script = f"{setup}\nfrom tbrnet.cli import main\nmain()"
    return subprocess.run([sys.executable, "-Pc", script, *words], capture_output=True, text=True)


@pytest.mark.skipif(os.name == "nt", reason="needs a limit on the size of files")
@pytest.mark.parametrize("room", [100, 30_000])
def test_a_full_disk_is_one_line(store, tmp_path, room):
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))"
    done = command(limit, "export", store, tmp_path / "out/x.h5")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and "x.h5" in done.stderr
    assert not list((tmp_path / "out").iterdir())


def test_a_killed_export_leaves_nothing_after_the_next(store, tmp_path):
    kill = "import os, pathlib; pathlib.Path.replace = lambda *_: os._exit(9)"
    assert command(kill, "export", store, tmp_path / "out/x.h5").returncode == 9
    tbrnet.export_features(store, tmp_path / "out/x.h5")
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["x.h5"]


CTRL_C = """
import signal, threading, zarr
write = zarr.storage.LocalStore.set
async def interrupting(self, key, value):
    if key == "features/c.5.0.0":
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    await write(self, key, value)
signal.signal(signal.SIGINT, signal.default_int_handler)
zarr.storage.LocalStore.set = interrupting
"""


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_ctrl_c_is_one_line(tmp_path):
    imported(np.random.default_rng(0).random((200, 2, 3)), tmp_path)
    done = command(CTRL_C, "import", tmp_path / "x.h5", tmp_path / "cut")
    assert done.returncode == 130 and done.stderr.splitlines()[-1].startswith("Interrupted")
    assert len([line for line in done.stderr.splitlines() if line and "%|" not in line]) == 1
    assert tbrnet.import_features(tmp_path / "x.h5", tmp_path / "cut").added == 200


def test_an_export_of_format_1_is_the_same_export(tmp_path):
    old = shutil.copytree(Path(__file__).parents[2] / "formats/1", tmp_path / "old")
    assert tbrnet.import_features(old / "export/left", tmp_path / "part").added == 4
    assert Store(tmp_path / "part").header.provenance == Store(old / "store").header.provenance
    assert Store(tmp_path / "part").knows_files
    assert tbrnet.export_features(old / "store", old / "export") == 8
