"""When a player shows each frame of a file, whatever is wrong with its time stamps."""

from collections.abc import Sequence

import av
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray

JUMP_SECONDS = 10.0  # beyond this, FFmpeg's own tools take a stream's clock for reset
CODEC_DELAY_SECONDS = 0.1  # encoders alone put this much between sound and picture
SAME_WITHIN_FRAMES = 1.5

Stamps = NDArray[np.int64]
Times = NDArray[np.float64]


class Clock:
    """What a file declares about the time of one track. `fps` serves where it states no rate."""

    def __init__(self, container: InputContainer, stream: av.VideoStream, fps: float) -> None:
        name, flags = container.format.name, av.format.Flags(container.format.flags)
        self.tick = float(stream.time_base or 0)
        self.rate = float(stream.guessed_rate or stream.average_rate or fps)
        # FFmpeg makes up 25 frames a second for a raw stream that states none.
        is_raw = av.format.Flags.no_timestamps in flags
        self.given_rate = fps if is_raw and not stream.codec_context.framerate else None
        # Only a broadcast's clock jumps forwards: elsewhere a long gap is a picture that stays.
        self.may_jump = av.format.Flags.ts_discont in flags and name != "ogg"
        # A player's clock starts with the first track to start.
        self.origin = None if container.start_time is None else container.start_time / av.time_base
        self.start = stream.start_time
        # An AVI's stamps are made up, and run a frame or two late.
        self.codec_delay = max(CODEC_DELAY_SECONDS, 2.5 / self.rate if name == "avi" else 0)

    def literal(self, stamps: Stamps, count: int) -> Times:
        """Count from the first frame: by the stamps, if every frame has one and they rise."""
        if len(stamps) == count and self.tick and (np.diff(stamps) > 0).all():
            return np.asarray((stamps - stamps[0]) * self.tick, np.float64)
        return np.asarray(np.arange(count) / self.rate, np.float64)

    def played(self, literal: Times, shown: Stamps) -> Times:
        """Correct `literal` where a player would differ. `shown` may lack some frames' stamps."""
        if self.given_rate:
            return np.arange(len(literal), dtype=np.float64) / self.given_rate
        times, first = literal, self.start
        if len(shown) == len(literal):
            first = int(shown[0])
            if self.tick and (np.diff(shown) > 0).any():
                mended = self._mended(shown)
                if np.abs(mended - literal).max() > SAME_WITHIN_FRAMES * np.median(np.diff(mended)):
                    times = mended
        if first is None or self.origin is None:
            return times
        delay = round(first * self.tick - self.origin, 6)
        return times + delay if delay > self.codec_delay else times

    def _mended(self, shown: Stamps) -> Times:
        """Close the jumps. Frames that share a stamp share the time until the next."""
        steps = np.diff(shown).astype(np.float64)
        usual = np.median(steps[steps > 0])
        longest = max(JUMP_SECONDS / self.tick, 10 * usual) if self.may_jump else np.inf
        steps[(steps < 0) | (steps > longest)] = usual
        ticks, firsts = np.unique(np.cumsum(np.append(0, steps)), return_index=True)
        firsts, ticks = np.append(firsts, len(shown)), np.append(ticks, ticks[-1] + usual)
        return np.asarray(np.interp(np.arange(len(shown)), firsts, ticks) * self.tick, np.float64)


def showing_order(stamps: Sequence[int], are_keys: Sequence[int]) -> Stamps:
    """Sort packets' stamps within each piece. A piece begins where a key frame steps back."""
    values = np.asarray(stamps, np.int64)
    starts = 1 + np.flatnonzero((np.diff(values) < 0) & np.asarray(are_keys[1:], bool))
    return np.concatenate([np.sort(piece) for piece in np.split(values, starts)])
