"""Faster forms of an encoder's layers, derived from its weights."""
