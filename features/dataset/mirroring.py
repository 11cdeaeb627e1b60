"""Classes whose names say that a mirror image would be another class."""

import re

DIRECTION = re.compile(
    r"(left|right|east|west)(wards?|hand(ed)?|bound)?|(anti|counter)?clockwise|a?c?cw|ltr|rtl"
)


def can_mirror(label: str) -> bool:
    """Mirroring is only ever done on request, and even then not to `swipe_left` or `circleCW`."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*", label)
    return not any(DIRECTION.fullmatch(word.lower()) for word in words)
