import pickle

import numpy as np
import torch
from synthetic import write_store

import tbrnet


def test_a_store_is_a_dataset_with_a_table(tmp_path):
    values = np.arange(5 * 2 * 4).reshape(5, 2, 4)
    store = write_store(tmp_path / "s", values, ["b", "a", "", "b", "a"], list("ppqqq"))
    features = pickle.loads(pickle.dumps(tbrnet.open_features(store)))  # as a loader's workers do
    assert features.videos["group"].tolist() == list("ppqqq") and features.classes == ["a", "b"]
    ((x, labels),) = torch.utils.data.DataLoader(features, 5)
    assert (x.numpy() == values).all() and labels.tolist() == [1, 0, -1, 1, 0]
    assert (features[-1][0] == x[4]).all() and len(list(features)) == 5
