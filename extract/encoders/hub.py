"""Fetching pretrained weights, with one clear error when that fails."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import hf_hub_download

from tbrnet.features.errors import UserError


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
