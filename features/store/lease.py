"""Being the only writer of a store on S3: an object that names its owner, and runs out.

Every write of it is conditional on the version that was just read, so of two writers that see one
expired lease, only one takes it.
"""

import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from tbrnet.features.errors import UserError

SECONDS = 60.0
SAFE_SHARE = 0.8  # clocks differ, and a write takes time
LOST_RACE = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")


class Lease:
    def __init__(self, files: Any, path: str, store: object) -> None:
        self.files, self.path, self.store = files, path, store
        self.owner = uuid.uuid4().hex
        self.ends = 0.0

    @contextmanager
    def held(self) -> Iterator[None]:
        if not self._claim(is_first=True):
            raise UserError(
                f"Another process is writing {self.store}. Wait for it to end, or for "
                f"{SECONDS:g} seconds after it was killed."
            )
        done = threading.Event()

        def renew() -> None:
            while not done.wait(SECONDS / 6) and time.time() < self.ends:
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
                content = f"{now + SECONDS} {self.owner}".encode()
                self.files.pipe_file(self.path, content, **condition)
            except OSError as error:
                answer = getattr(error.__cause__, "response", {}).get("Error", {})
                if answer.get("Code") not in LOST_RACE:
                    raise
                is_ours = False
        self.ends = now + SAFE_SHARE * SECONDS if is_ours else 0.0
        return is_ours
