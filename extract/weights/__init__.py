"""From a name or a path to an encoder: the catalog, the hub, the warm start."""
