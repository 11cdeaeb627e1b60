"""Where a store lies, on disk or in object storage, and being its only writer."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import fsspec

from tbrnet.features.errors import UserError
from tbrnet.features.outputs import LOCK, locked
from tbrnet.features.store.lease import Lease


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
        if not self.is_local:
            self.lease = Lease(self.files, self / f"{folder}/{LOCK}", self)
        with self.lease.held() if self.lease else locked(Path(self / folder), self):
            yield

    def check_lease(self) -> None:
        if self.lease:
            self.lease.check()
