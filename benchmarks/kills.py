"""Kill extractions at random moments, and check that each store ends as an undisturbed one.

python benchmarks/kills.py VIDEOS [--kills 100]
"""

import multiprocessing
import random
import tempfile
import time
from pathlib import Path

import click
import numpy as np
import zarr

import tbrnet


def extract(videos, store):
    tbrnet.extract_features(videos, store, encoder="tiny", reading=tbrnet.Reading(segments=2))


def contents(store):
    return {name: array[:] for name, array in zarr.open_group(store, mode="r").arrays()}


def survive(videos, folder, kills):
    """Kill until `kills` have landed, finishing and checking a store whenever one outlasts them."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tbrnet.extract.job"])

    def attempt(store, seconds):
        process = context.Process(target=extract, args=(videos, store))
        process.start()
        started = time.monotonic()
        process.join(seconds)
        process.kill()
        process.join()
        assert process.exitcode in (0, -9)
        return process.exitcode != 0, time.monotonic() - started

    whole = attempt(Path(folder, "whole"), None)[1]
    expected, chance, landed, stores = contents(Path(folder, "whole")), random.Random(0), 0, 0
    while landed < kills:
        store = Path(folder, str(stores := stores + 1))
        while landed < kills and attempt(store, chance.uniform(0, whole))[0]:
            landed += 1
        attempt(store, None)
        np.testing.assert_equal(contents(store), expected)
        assert not list(store.rglob("*.partial"))
    return landed


@click.command()
@click.argument("videos")
@click.option("--kills", default=100)
def main(videos, kills):
    with tempfile.TemporaryDirectory() as folder:
        print(f"{survive(videos, folder, kills)} kills; every store equals the undisturbed one.")


if __name__ == "__main__":
    main()
