"""The Zarr store of segment features, what made it, and its import and export."""
