"""The Zarr store of segment features."""
