"""The decoders and the probes."""
