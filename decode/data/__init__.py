"""From stored features to what a decoder reads."""
