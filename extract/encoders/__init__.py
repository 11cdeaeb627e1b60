"""The networks that turn a segment into a feature."""
