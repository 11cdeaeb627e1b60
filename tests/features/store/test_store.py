import errno
import itertools
import json
import shutil

import numpy as np
import pytest
import xarray
import zarr

import tbrnet
from tbrnet.features.dataset.video import Video
from tbrnet.features.store.header import Header
from tbrnet.features.store.spec import FeatureSpec
from tbrnet.features.store.store import Store
from tbrnet.features.store.writer import Writer


def sync(path, contents):
    """Do what an extraction does. A video's features are its content's number."""
    with Writer.open(path) as writer:
        if not writer.is_begun:
            writer.set_header(
                Header(spec=FeatureSpec(encoder="x", imported="0"), segments=2, feature=[("x", 3)])
            )
        writer.update([Video(name=n, label=n[0], content=str(c)) for n, c in contents.items()])
        todo = [row for row in writer.rows().values() if writer.videos[row].status != "done"]
        for row in todo:
            writer.put([row], {"features": [np.full((2, 3), float(writer.videos[row].content))]})
        return len(todo)


def held(path):
    store = Store(path)
    assert store.array("video")[:].tolist() == [video.name for video in store.videos]
    return {name: store.read("features", [row])[0, 0, 0] for name, row in store.rows().items()}


FIRST = {"a/1": 1, "a/2": 2, "b/3": 3, "b/4": 4}
SECOND = {"a/1": 2, "a/2": 1, "a/3": 3, "b/4": 40, "b/5": 5}  # swapped, moved, changed, new


def test_features_follow_content(tmp_path):
    assert [sync(tmp_path, x) for x in (FIRST, FIRST, SECOND, {"a/1": 2}, SECOND)] == [
        4,
        0,
        2,
        0,
        0,
    ]
    assert held(tmp_path) == SECOND
    assert {v.name: v.label for v in Store(tmp_path).videos}["a/3"] == "a"


@pytest.mark.parametrize("before", [None, FIRST])
def test_a_full_disk_at_every_write_loses_and_mixes_nothing(tmp_path, monkeypatch, before):
    real = zarr.storage.LocalStore.set
    if before:
        sync(tmp_path / "start", before)
    for allowed in itertools.count():
        path, writes = tmp_path / str(allowed), itertools.count()
        if before:
            shutil.copytree(tmp_path / "start", path)

        async def failing(*arguments, writes=writes, allowed=allowed):
            if next(writes) >= allowed:
                raise OSError(errno.ENOSPC, "No space left on device")
            await real(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(zarr.storage.LocalStore, "set", failing)
            try:
                sync(path, SECOND)
                break
            except OSError:
                pass
        assert sync(path, SECOND) <= (2 if before else 5)
        assert held(path) == SECOND
    assert allowed > 10


@pytest.mark.parametrize("chunk", ["features/1.0.0", "record/0", "video/0"])
@pytest.mark.parametrize("harm", ["flip", "remove"])
def test_damage_is_caught_and_redone(cli, tmp_path, chunk, harm):
    sync(tmp_path, FIRST)
    folder, name = chunk.split("/")
    file = tmp_path / folder / f"c.{name}"
    data = bytearray(file.read_bytes())
    data[5] ^= 1
    file.write_bytes(data) if harm == "flip" else file.unlink()
    if folder == "features":
        with pytest.raises(tbrnet.UserError, match="--verify"):
            held(tmp_path)
    result = cli("inspect", tmp_path, "--verify", status=int(folder != "video"))
    named = {"features": "a/2: damaged", "record": "record of a/1, a/2"}
    assert named[folder] in result.stderr if folder in named else not result.stderr
    assert sync(tmp_path, FIRST) == {"features": 1, "record": 0, "video": 0}[folder]
    assert held(tmp_path) == FIRST
    cli("inspect", tmp_path, "--verify")


def test_a_second_writer_is_refused(tmp_path):
    with Writer.open(tmp_path), pytest.raises(tbrnet.UserError, match="Another process"):
        sync(tmp_path, FIRST)


def test_a_folder_of_somebody_elses_is_refused(tmp_path):
    zarr.create_group(tmp_path)
    before = (tmp_path / "zarr.json").read_bytes()
    with pytest.raises(tbrnet.UserError, match="not empty"):
        sync(tmp_path, FIRST)
    assert [p.read_bytes() for p in tmp_path.iterdir()] == [before]


def test_a_newer_format_is_refused(tmp_path):
    sync(tmp_path, FIRST)
    group = json.loads((tmp_path / "zarr.json").read_text())
    group["attributes"]["tbrnet"]["format"] += 1
    (tmp_path / "zarr.json").write_text(json.dumps(group))
    for call in (lambda: sync(tmp_path, FIRST), lambda: tbrnet.inspect(tmp_path)):
        with pytest.raises(tbrnet.UserError, match="upgrade tbrnet"):
            call()


def test_xarray_opens_a_store(shared_out):
    data = xarray.open_zarr(shared_out / "features.zarr", consolidated=False, chunks=None)
    assert data.features.dims == ("video", "segment", "feature")
    assert data.features.dtype == np.float16
    assert data.label.sel(video="up/take0_up.mp4").item() == "up"
