"""Runs: what was trained, what it predicted, and how well."""
