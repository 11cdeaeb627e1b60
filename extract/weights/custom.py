"""Knowing a user's own encoder again: by its weights, its sampling, and the code that it runs."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tbrnet.extract.models.base import Encoder
from tbrnet.extract.versions import library_versions
from tbrnet.features.runtime.definitions import code_digest
from tbrnet.features.runtime.files import digest
from tbrnet.features.store.spec import UNSTATED

PREFIX = "custom:"


def name_of(network: Encoder) -> str:
    return PREFIX + type(network).__name__


def weights_of(network: Encoder) -> str:
    return digest([network.weights_hash(), _sampling(network)])


def format_1_weights(network: Encoder) -> Iterator[str]:
    """Format 1 hashes the class's source too, or nothing where it had no file."""
    sources: list[str | None] = [None]
    with suppress(OSError, TypeError):
        sources.append(digest(inspect.getsource(type(network))))
    for weights in network.named_hashes():
        yield from (digest([weights, source, _sampling(network)]) for source in sources)


def _sampling(network: Encoder) -> dict[str, Any]:
    return replace(network.sampling, **UNSTATED).to_json()  # the spec has the rest


def code_of(network: Encoder) -> str:
    """Return the hash of its code, and that of the versions under which this hash holds."""
    return f"{code_digest(network)}/{digest(library_versions())[:8]}"


def is_edited(code: str, known: Iterable[str | None]) -> bool:
    """Whether `code` surely differs from the `known`. Under other versions, only features tell."""
    versions = code.partition("/")[2]
    alike = {other for other in known if other and other.partition("/")[2] == versions}
    return bool(alike) and code not in alike
