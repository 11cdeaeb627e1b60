"""Reading videos in separate processes, so that one that hangs or crashes costs one video.

They are plain subprocesses: `multiprocessing` would import the caller's script again, with torch,
and its pools can't replace a single stuck worker.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from queue import LifoQueue
from typing import TYPE_CHECKING, Self

import cv2

from tbrnet.extract.video.clip import Clip, clip_of, read_clip
from tbrnet.extract.video.file import FrameArray
from tbrnet.extract.video.framing import Image
from tbrnet.features.dataset.identity import cause
from tbrnet.features.dataset.video import Video
from tbrnet.features.runtime.errors import VideoError
from tbrnet.features.runtime.threads import map_ahead
from tbrnet.features.store.spec import Sampling

if TYPE_CHECKING:  # the readers' processes never load torch
    import torch

STALL_SECONDS = 60.0
HEARTBEAT_SECONDS = 0.5
GPU_FLOWS = 2  # videos whose TV-L1 is in a GPU's memory at once
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    # glibc then keeps one video's memory for the next, which saves faulting it in again. Larger
    # blocks, such as those that index a long recording, go back to the system.
    "MALLOC_MMAP_THRESHOLD_": str(6_000_000),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}
# Loads the very package that the parent runs, installed or not.
START = """
import sys, types
sys.modules["tbrnet"] = package = types.ModuleType("tbrnet")
package.__path__ = [sys.argv[1]]
from tbrnet.extract.video.readers import serve
serve()
"""


class Reader:
    """One process, started again after it dies."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None

    def read(
        self, video: Video, sampling: Sampling, segments: Sequence[int] | None
    ) -> Clip | VideoError:
        if self.process is None or self.process.poll() is not None:
            self.close()
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", START, str(Path(__file__).parents[2])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | ENVIRONMENT,
                start_new_session=True,  # Ctrl-C is the parent's to handle
            )
        process, answer = self.process, None
        assert process.stdin and process.stdout
        heard = time.monotonic()
        try:
            pickle.dump((video, sampling, segments), process.stdin)
            process.stdin.flush()
            while answer is None:
                heard, watchdog = time.monotonic(), threading.Timer(STALL_SECONDS, process.kill)
                watchdog.start()
                try:
                    answer = pickle.load(process.stdout)
                finally:
                    watchdog.cancel()
        except EOFError, OSError, ValueError, pickle.UnpicklingError:
            self.close()
            if time.monotonic() - heard >= STALL_SECONDS:
                return VideoError(f"the reader hung on it for {STALL_SECONDS:g} s")
            return VideoError(f"the reader crashed on it (exit status {process.returncode})")
        assert isinstance(answer, Clip | VideoError)
        return answer

    def close(self) -> None:
        process, self.process = self.process, None
        if process is not None:
            with suppress(OSError), process:
                process.kill()


class Readers:
    """A pool of `Reader`s, for use in a `with` block."""

    def __init__(self, workers: int, device: str = "cpu") -> None:
        self.device = device
        self.flowing = threading.Semaphore(workers if device == "cpu" else GPU_FLOWS)
        self.all = [Reader() for _ in range(workers)]
        self.idle: LifoQueue[Reader] = LifoQueue()
        for reader in self.all:
            self.idle.put(reader)

    @classmethod
    def feeding(cls, device: torch.device, workers: int | None) -> Self:
        """Beside a GPU, reading sets the pace. On a CPU a reader feeds two encoding cores."""
        import torch

        cores = torch.get_num_threads()
        if sharing := os.environ.get("LOCAL_WORLD_SIZE"):  # torchrun sets the threads to 1
            cores = max(cores, (os.cpu_count() or 1) // int(sharing))
        return cls(workers or (max(2, cores // 2) if device.type == "cpu" else cores), str(device))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for reader in self.all:
            reader.close()

    def read(
        self, video: Video, sampling: Sampling, segments: Sequence[int] | None = None
    ) -> Clip | VideoError:
        reader = self.idle.get()
        try:
            clip = reader.read(video, sampling, segments)
        finally:
            self.idle.put(reader)
        return clip if isinstance(clip, VideoError) else self._with_flow(clip)

    def read_frames(
        self, frames: Image, sampling: Sampling, segments: Sequence[int] | None = None
    ) -> Clip | VideoError:
        """Read an array. There is no decoder that could crash, so it stays in this process."""
        try:
            clip = clip_of(FrameArray(frames, sampling), Video(name=""), sampling, segments)
        except VideoError as error:
            return error
        return self._with_flow(clip)

    def _with_flow(self, clip: Clip) -> Clip:
        if clip.pending is None:
            return clip
        from tbrnet.extract.video.tvl1 import with_flow

        with self.flowing:
            # An Apple GPU takes one thread, and that is the encoder's.
            return with_flow(clip, "cpu" if self.device.startswith("mps") else self.device)

    def map(self, videos: Iterable[Video], sampling: Sampling) -> Iterator[Clip | VideoError]:
        """Read ahead of the consumer, in order."""
        return map_ahead(lambda video: self.read(video, sampling), videos, len(self.all))


def serve() -> None:
    """Answer requests until the parent goes. None means "still working"."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a codec prints stays out of the answers
    cv2.setNumThreads(1)
    spoke = time.monotonic()

    def send(answer: Clip | VideoError | None) -> None:
        nonlocal spoke
        try:
            pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
            answers.flush()
        except BrokenPipeError:
            os._exit(0)
        spoke = time.monotonic()

    def alive() -> None:
        if time.monotonic() - spoke > HEARTBEAT_SECONDS:
            send(None)

    with suppress(EOFError):
        while True:
            video, sampling, segments = pickle.load(sys.stdin.buffer)
            try:
                send(read_clip(video, sampling, segments, alive))
            except Exception as error:  # whatever a strange file provokes is that file's failure
                send(VideoError(cause(error) or type(error).__name__))
