"""Labelling new videos with what a run has learned."""
