"""How near one store's features lie to another's: python benchmarks/precision.py EXACT OTHER"""

import sys

import torch

from tbrnet.features.store.store import Store


def centred(location):
    store = Store(location)
    rows = [row for _, row in sorted(store.rows().items())]
    features = torch.tensor(store.read("features", rows)).float().flatten(0, 1)
    return features - features.mean(dim=0)


def cosines(exact, other):
    return torch.cosine_similarity(centred(exact), centred(other))


if __name__ == "__main__":
    found = cosines(*sys.argv[1:])
    print(f"mean cosine after centring {found.mean():.4f}; lowest segment {found.min():.3f}")
