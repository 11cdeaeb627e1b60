"""How near one store's features lie to another's: python benchmarks/precision.py EXACT OTHER"""

import sys

import torch

from tbrnet.features.store.store import Store


def features(location, array="features"):
    """Return an array's rows in the order of their videos' names."""
    store = Store(location)
    return store.read(array, [row for _, row in sorted(store.rows().items())])


def centred(location):
    segments = torch.tensor(features(location)).float().flatten(0, 1)
    return segments - segments.mean(dim=0)


def cosines(exact, other):
    return torch.cosine_similarity(centred(exact), centred(other))


if __name__ == "__main__":
    found = cosines(*sys.argv[1:])
    print(f"mean cosine after centring {found.mean():.4f}; lowest segment {found.min():.3f}")
