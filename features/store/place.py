"""Where a store lies, on disk or in object storage, and being its only writer."""

import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec

from tbrnet.features.errors import UserError
from tbrnet.features.outputs import LOCK, locked

LEASE_SECONDS = 60.0


class Place:
    """A local folder, or an `s3://` prefix."""

    def __init__(self, location: str | Path) -> None:
        self.is_local = "://" not in str(location)
        self.location = str(location).rstrip("/") or "/"
        if not self.is_local and not self.location.startswith("s3://"):
            raise UserError(f"{location}: a store is a folder, or an s3:// address.")
        try:
            self.files = fsspec.filesystem(
                "file" if self.is_local else "s3", use_listings_cache=False
            )
        except ImportError:
            raise UserError("s3:// stores need s3fs: pip install s3fs") from None
        self.root = str(Path(location).absolute()) if self.is_local else self.location
        self.lease_ends = math.inf

    def __str__(self) -> str:
        return self.location

    def __truediv__(self, name: str) -> str:
        return f"{self.root}/{name}"

    @property
    def for_zarr(self) -> str | Path:
        return Path(self.root) if self.is_local else self.root

    def names(self, folder: str = "") -> list[str]:
        try:
            paths = self.files.ls(self / folder, detail=False)
        except FileNotFoundError:
            return []
        return [Path(path).name for path in paths if not path.endswith("/")]  # S3's folder marker

    def refer_to(self, target: str) -> str:
        """Spell a path so that it still holds when both folders move together."""
        if "://" in target:
            return target
        if not self.is_local:
            return str(Path(target).resolve())
        return Path(os.path.relpath(Path(target).resolve(), Path(self.root).resolve())).as_posix()

    def follow(self, reference: str) -> str:
        """Undo `refer_to`."""
        if "://" in reference or Path(reference).is_absolute():
            return reference
        if not self.is_local:
            return self / reference
        return os.path.normpath(Path(self.root).resolve() / reference)

    @contextmanager
    def writing(self, folder: str) -> Iterator[None]:
        """Hold the lock, which lies in `folder`."""
        with locked(Path(self / folder), self) if self.is_local else self._lease(folder):
            yield

    @contextmanager
    def _lease(self, folder: str) -> Iterator[None]:
        """An object that only one can create. It is renewed, so that a dead writer's runs out."""
        lease, done = self / f"{folder}/{LOCK}", threading.Event()
        with suppress(FileNotFoundError):
            if float(self.files.cat_file(lease)) < time.time():
                self.files.rm_file(lease)

        def write(mode: str) -> None:
            now = time.time()
            self.files.pipe_file(lease, str(now + LEASE_SECONDS).encode(), mode=mode)
            self.lease_ends = now + 0.8 * LEASE_SECONDS  # clocks differ, and a write takes time

        def renew() -> None:
            while not done.wait(LEASE_SECONDS / 6) and time.time() < self.lease_ends:
                with suppress(OSError):
                    write("overwrite")

        try:
            write("create")
        except FileExistsError:
            raise UserError(
                f"Another process is writing {self}. Wait for it to end, or for "
                f"{LEASE_SECONDS:g} seconds after it was killed."
            ) from None
        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            done.set()
            renewer.join()
            if time.time() < self.lease_ends:  # otherwise it may be another writer's by now
                self.files.rm_file(lease)

    def check_lease(self) -> None:
        """Refuse to write after a sleep or an outage that let another writer in."""
        if time.time() >= self.lease_ends:
            raise UserError(f"The lock on {self} ran out. Run the command again to go on.")
