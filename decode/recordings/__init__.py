"""Stage two for long recordings: decoders that answer for each segment."""
