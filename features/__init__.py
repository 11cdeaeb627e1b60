"""The data that both stages share: videos, splits, the store and runs."""
