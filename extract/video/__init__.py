"""Reading frames and optical flow. Nothing here imports torch, so readers start quickly."""
