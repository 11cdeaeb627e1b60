import pytest

import tbrnet


def results(run):
    return (run / "results.csv").read_text()


def test_a_run_is_repeated_from_its_file_alone(cli, shared_out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cli("run", "--config", shared_out / "run/experiment.toml", "again")
    assert results(tmp_path / "again/run") == results(shared_out / "run")
    cli("train-decoder", shared_out / "features.zarr", "second", "--config", shared_out)
    assert results(tmp_path / "second") == results(shared_out / "run")


def test_a_sweep_is_repeated_and_options_overrule_it(cli, store, tmp_path):
    first = tbrnet.ablate(
        store,
        tmp_path / "first",
        sweep={"hidden": [None, 4]},
        training=tbrnet.DecoderTraining(preset="tiny", epochs=2),
        protocol=tbrnet.Protocol(folds=3, split=2),
        running=tbrnet.Running(seeds=1),
    )
    again = tbrnet.ablate(run=tmp_path / "again", **tbrnet.read_config(first.folder))
    assert results(again.folder) == results(first.folder)
    cli("ablate", "--config", first.folder, "--split", 3, "--hidden", 2, tmp_path / "other")
    other = tbrnet.Run(tmp_path / "other")
    assert set(other.results["split"]) == {3} and other.manifest.rows[0].settings["hidden"] == 2
    assert other.manifest.rows[0].settings["epochs"] == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[training]\nhiden = 3", "'hiden'"),
        ("[training]\nhidden = 'big'", "whole number"),
        ("hidden = 3", "takes only"),
        ("protocol = 3", "a dict belongs"),
        ("command = 'train-encoder'", "Give it to that command"),
        ("[protocol]", "Give the store"),
    ],
)
def test_a_faulty_file_names_its_cause(cli, tmp_path, text, cause):
    (tmp_path / "e.toml").write_text(text)
    said = cli("train-decoder", "--config", tmp_path / "e.toml", tmp_path / "r", status=2).stderr
    assert cause in said
