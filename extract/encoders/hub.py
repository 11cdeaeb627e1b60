"""Fetching pretrained weights, with one clear error when that fails."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError, RepositoryNotFoundError

from tbrnet.features.errors import UserError

SIGNS = {"UCF101": r"ucf(?![-_ ]?crime)|ApplyEyeMakeup", "HMDB51": r"hmdb|flic_flac"}
INCIDENTAL = ("_name_or_path", "transformers_version")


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


def weights_file(repository: str) -> Path:
    with fetching(repository):
        return Path(hf_hub_download(repository, "model.safetensors"))


def text_of(model: str, file: str) -> str:
    """Return a small file from a model's folder or repository, or nothing where it has none."""
    try:
        path = Path(model, file) if Path(model).is_dir() else Path(hf_hub_download(model, file))
        return path.read_text(encoding="utf-8", errors="replace")
    except EntryNotFoundError, RepositoryNotFoundError, HFValidationError, FileNotFoundError:
        return ""


def settings_of(model: str, file: str) -> dict[str, Any]:
    """Return one of a model's JSON files, less the entries that say only who saved it."""
    with fetching(model):
        settings = json.loads(text_of(model, file) or "{}")
        return {name: x for name, x in settings.items() if name not in INCIDENTAL}


def fine_tuned_on(model: str, labels: Sequence[str] = ()) -> tuple[str, ...]:
    """Return the public data sets that a checkpoint's name, card or classes say it learned."""
    with fetching(model):
        card = text_of(model, "README.md")
    header = re.match(r"\s*---\s(.*?)\n---", card, re.DOTALL)
    claims = re.findall(
        r"(?:fine[- ]?tun|train)(?:ed|ing)\b(?:[^.]|\.\S){0,300}", card, re.IGNORECASE
    )
    evidence = "\n".join(
        [Path(model).resolve().name, header[1] if header else "", *claims, *labels]
    )
    return tuple(name for name, sign in SIGNS.items() if re.search(sign, evidence, re.IGNORECASE))
