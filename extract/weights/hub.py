"""Fetching pretrained weights, with one clear error when that fails."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from huggingface_hub import constants, hf_hub_download, resolve_revision, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionResolutionError,
)

from tbrnet.features.runtime.errors import UserError, some

SIGNS = {
    "UCF101": r"ucf(?![-_ ]?crime)|ApplyEyeMakeup",
    "HMDB51": r"hmdb|flic_flac",
    "Kinetics": r"kinetics|\bk[467]00\b",
}
INCIDENTAL = ("_name_or_path", "transformers_version")
CARD = "README.md"

_commits: ContextVar[dict[str, str]] = ContextVar("commits")
_needs_card = ContextVar("needs_card", default=True)


@contextmanager
def fetching(model: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # timm, transformers and their HTTP client share no error type
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(
            f"Can't load the pretrained model {model}: {reason}\n"
            "Check its name and the connection to huggingface.co. Offline, copy the Hugging Face "
            "cache from another machine, or give timm: or hf: a local folder."
        ) from error


@contextmanager
def pinning(recorded: Mapping[str, str] | None = None) -> Iterator[dict[str, str]]:
    """Yield the commit of each repository that is loaded inside the block.

    `recorded` are a store's: they are loaded again, and their cards were read when it began.
    """
    commits = dict(recorded or {})
    with _commits.set(commits), _needs_card.set(recorded is None):
        yield commits


def revision(repository: str) -> str | None:
    """Return the commit to load, or None for the latest."""
    return _commits.get({}).get(repository)


def pin(repository: str, asked: str | None = None) -> None:
    """Note the commit that is `asked` for, or else the one that the cache has just given."""
    if not revision(repository) and not Path(repository).is_dir():
        with suppress(RevisionResolutionError, HFValidationError):
            commit = resolve_revision(
                repository, revision=asked, local_files_only=not asked
            ).resolved
            _commits.get({})[repository] = commit


def weights_file(repository: str) -> Path:
    with fetching(repository):
        path = hf_hub_download(repository, "model.safetensors", revision=revision(repository))
    pin(repository)
    return Path(path)


def text_of(model: str, file: str) -> str:
    """Return a small file from a model's folder or repository, or nothing where it has none."""
    try:
        path = Path(model, file)
        if not Path(model).is_dir():
            path = Path(hf_hub_download(model, file, revision=revision(model)))
        return path.read_text(encoding="utf-8", errors="replace")
    except LocalEntryNotFoundError:  # out of reach, which is not the same as having none
        if file == CARD:
            _refuse_without_card(model)
        return ""
    except EntryNotFoundError, RepositoryNotFoundError, HFValidationError, FileNotFoundError:
        return ""


def _refuse_without_card(model: str) -> None:
    known = try_to_load_from_cache(model, CARD, revision=revision(model))
    if known is None and _needs_card.get():  # anything else: the hub has said that it has none
        cached = Path(constants.HF_HUB_CACHE, f"models--{model.replace('/', '--')}", "snapshots")
        raise UserError(
            f"{model}'s card is not in the cache, and huggingface.co can't be reached, so tbrnet "
            "can't tell whether it was fine-tuned on the videos that you will score. Run this "
            f"once online, or save the card as {cached / (revision(model) or 'COMMIT') / CARD}. "
            'A line of your own will do, such as "Trained on Kinetics-400."'
        )


def settings_of(model: str, file: str) -> dict[str, Any]:
    """Return one of a model's JSON files, less the entries that say only who saved it."""
    with fetching(model):
        settings = json.loads(text_of(model, file) or "{}")
        return {name: x for name, x in settings.items() if name not in INCIDENTAL}


def refuse_missing(model: str, missing: Sequence[str]) -> None:
    if missing:
        raise UserError(
            f"{model} has no weights for {some(sorted(missing))}, which would be left untrained. "
            "Use a complete checkpoint, or upgrade the library that loads it."
        )


def fine_tuned_on(model: str, labels: Sequence[str] = ()) -> tuple[str, ...]:
    """Return the public data sets that a checkpoint's name, card or classes say it learned."""
    with fetching(model):
        card = text_of(model, CARD)
    header = re.match(r"\s*---\s(.*?)\n---", card, re.DOTALL)
    claims = re.findall(
        r"(?:fine[- ]?tun|train)(?:ed|ing)\b(?:[^.]|\.\S){0,300}", card, re.IGNORECASE
    )
    folder = Path(model).resolve()
    if folder.parent.name == "snapshots":  # in the cache, where the name lies two folders up
        folder = folder.parents[1]
    evidence = "\n".join([folder.name, header[1] if header else "", *claims, *labels])
    return tuple(name for name, sign in SIGNS.items() if re.search(sign, evidence, re.IGNORECASE))
