"""Stage one: videos in, segment features out."""
