import os
import time
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest
import s3fs
from moto.server import ThreadedMotoServer

import tbrnet
from tbrnet.extract.models.base import seed_weights
from tbrnet.extract.settings import Variant
from tbrnet.extract.weights import loading, saved
from tbrnet.features.store.generations import keep_generation
from tbrnet.features.store.location import Lease
from tbrnet.features.store.store import Store
from tbrnet.features.store.writer import Writer


@pytest.fixture(scope="module")
def server():
    """One for all tests, because s3fs keeps its clients, and their address, for the process."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server
    server.stop()


@pytest.fixture
def bucket(server, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
        "ACCESS_KEY_ID": "made-up",
        "SECRET_ACCESS_KEY": "made-up",
        "DEFAULT_REGION": "us-east-1",
        "EC2_METADATA_DISABLED": "true",
        "CONFIG_FILE": os.devnull,
        "SHARED_CREDENTIALS_FILE": os.devnull,
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    s3fs.S3FileSystem().mkdir("features")
    yield "s3://features"
    s3fs.S3FileSystem().rm("features", recursive=True)


def test_every_command_takes_a_store_on_s3(cli, bucket, shared_videos, shared_out, tmp_path):
    store, local = f"{bucket}/clips.zarr", Store(shared_out / "features.zarr")
    assert (
        "18 videos added"
        in cli("extract", shared_videos, store, "--encoder", "tiny", "--segments", 4).stdout
    )
    assert "18 kept" in cli("extract", shared_videos, store).stdout
    assert (Store(store).read("features", range(18)) == local.read("features", range(18))).all()
    cli("inspect", store, "--verify")
    cli("train-decoder", store, tmp_path / "run", "--preset", "tiny", "--split", 1, "--seeds", 1)
    cli("predict", tmp_path / "run", shared_videos / "up/take0_up.mp4")
    cli("export", store, tmp_path / "x.h5")
    assert "18 videos added" in cli("import", tmp_path / "x.h5", f"{bucket}/back.zarr").stdout

    with Writer.open(store) as writer:
        assert "Another process" in cli("extract", shared_videos, store, status=1).stderr
        saved.keep_with(writer, tiny := loading.load_encoder("tiny", Variant()))
        earlier = keep_generation(writer, with_features=True)
        seed_weights(tiny.network, 1)
        saved.keep_with(writer, replace(tiny, weights=tiny.network.weights_hash()))
    assert (Store(earlier).read("features", [3]) == local.read("features", [3])).all()
    assert loading.reopen(local.header.spec, f"{store}/encoder").weights == tiny.weights
    with pytest.raises(tbrnet.UserError, match="not a tbrnet store"):
        tbrnet.inspect(f"{bucket}/nothing")


def test_a_writer_whose_lease_ran_out_stops_and_leaves_the_next_ones(
    bucket, shared_out, monkeypatch
):
    files, header = s3fs.S3FileSystem(), Store(shared_out / "features.zarr").header
    files.call_s3("put_object", Bucket="features", Key="s/")  # a console's "Create folder"
    with ExitStack() as second:
        with Writer.open(f"{bucket}/s") as first:
            monkeypatch.setattr(
                "tbrnet.features.store.location.time",
                SimpleNamespace(time=lambda: time.time() + 61),
            )
            second.enter_context(Writer.open(f"{bucket}/s")).set_header(header)
            with pytest.raises(tbrnet.UserError, match="ran out"):
                first.put([0], {})
        with pytest.raises(tbrnet.UserError, match="Another process"), Writer.open(f"{bucket}/s"):
            pass


@pytest.mark.parametrize("left", [None, b"1.0", b"1.0 someone"])
def test_of_two_writers_that_see_one_free_lease_only_one_takes_it(bucket, monkeypatch, left):
    files, path = s3fs.S3FileSystem(), f"{bucket}/lock"
    if left:
        files.pipe_file(path, left)
    slow, quick = (Lease(files, path, "the store") for _ in range(2))
    write = files.pipe_file
    with ExitStack() as stack:

        def overtaken(*arguments, **condition):
            monkeypatch.setattr(files, "pipe_file", write)
            stack.enter_context(quick.held())
            return write(*arguments, **condition)

        monkeypatch.setattr(files, "pipe_file", overtaken)
        with pytest.raises(tbrnet.UserError, match="Another process"), slow.held():
            pass
        assert quick.owner.encode() in files.cat_file(path)
    assert not files.exists(path)
