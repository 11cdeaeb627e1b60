"""Stage two: decoders trained on stored features."""
