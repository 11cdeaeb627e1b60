"""How near one store's features lie to another's: python benchmarks/precision.py EXACT OTHER"""

import sys

import torch
import zarr


def centred(store):
    features = torch.tensor(zarr.open_group(store, mode="r")["features"][:]).float().flatten(0, 1)
    return features - features.mean(dim=0)


if __name__ == "__main__":
    cosines = torch.cosine_similarity(*map(centred, sys.argv[1:]))
    print(f"mean cosine after centring {cosines.mean():.4f}; lowest segment {cosines.min():.3f}")
