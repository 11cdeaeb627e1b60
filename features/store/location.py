"""Where a store lies, on disk or in object storage, and being its only writer."""

import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec

from tbrnet.features.runtime.errors import UserError
from tbrnet.features.runtime.files import LOCK, locked

LEASE_SECONDS = 60.0
SAFE_SHARE = 0.8  # clocks differ, and a write takes time
LOST_RACE = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


class StoreLocation:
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
        self.lease: Lease | None = None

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
        except FileNotFoundError, NotADirectoryError:
            return []
        return [Path(path).name for path in paths if not path.endswith("/")]  # S3's folder marker

    def refer_to(self, target: str) -> str:
        """Spell a path so that it still holds when both folders move together."""
        if "://" in target:
            return target
        whole = Path(target).resolve()
        if not self.is_local:
            return str(whole)
        try:
            return Path(os.path.relpath(whole, Path(self.root).resolve())).as_posix()
        except ValueError:  # on Windows, no relative path leads to another drive
            return str(whole)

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
        if self.is_local:
            lock = locked(Path(self / folder), self)
        else:
            self.lease = Lease(self.files, self / f"{folder}/{LOCK}", self)
            lock = self.lease.held()
        with lock:
            yield

    def check_lease(self) -> None:
        if self.lease:
            self.lease.check()


class Lease:
    """The lock of a store on S3: an object that names its owner, and runs out.

    Every write of it is conditional on the version that was just read, so of two writers that see
    one expired lease, only one takes it.
    """

    def __init__(self, files: Any, path: str, store: object) -> None:
        self.files, self.path, self.store = files, path, store
        self.owner = uuid.uuid4().hex
        self.ends = 0.0

    @contextmanager
    def held(self) -> Iterator[None]:
        if not self._claim(is_first=True):
            raise UserError(
                f"Another process is writing {self.store}. Wait for it to end, or for "
                f"{LEASE_SECONDS:g} seconds after it was killed."
            )
        done = threading.Event()

        def renew() -> None:
            while not done.wait(LEASE_SECONDS / 6) and time.time() < self.ends:
                with suppress(OSError):
                    self._claim()

        renewer = threading.Thread(target=renew, daemon=True)
        renewer.start()
        try:
            yield
        finally:
            done.set()
            renewer.join()
            with suppress(OSError):  # it runs out by itself
                if self._claim():  # not every provider has a conditional delete
                    self.files.rm_file(self.path)

    def check(self) -> None:
        """Refuse to write after a sleep or an outage that let another writer in."""
        if time.time() >= self.ends:
            raise UserError(f"The lock on {self.store} ran out. Run the command again to go on.")

    def _claim(self, is_first: bool = False) -> bool:
        """Take the lease, or renew it. Return whether it is ours."""
        now = time.time()
        try:
            condition = {"IfMatch": self.files.info(self.path, refresh=True)["ETag"]}
            ends, _, owner = self.files.cat_file(self.path).decode().partition(" ")
        except FileNotFoundError:
            condition, ends, owner = {"IfNoneMatch": "*"}, "0", ""
        is_ours = owner == self.owner or (is_first and float(ends) < now)
        if is_ours:
            try:
                content = f"{now + LEASE_SECONDS} {self.owner}".encode()
                self.files.pipe_file(self.path, content, **condition)
            except OSError as error:
                answer = getattr(error.__cause__, "response", {}).get("Error", {})
                if answer.get("Code") not in LOST_RACE:
                    raise
                is_ours = False
        self.ends = now + SAFE_SHARE * LEASE_SECONDS if is_ours else 0.0
        return is_ours


def is_store(path: str | Path) -> bool:
    return "://" in str(path) or Path(path, "zarr.json").exists()
