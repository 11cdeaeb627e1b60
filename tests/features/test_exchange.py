import h5py
import numpy as np
import pytest

import tbrnet
from tbrnet.features.store.store import Store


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
