"""How an encoder is trained: the presets, and what suits the device."""

from dataclasses import dataclass, fields, replace

from tbrnet.extract.settings import EncoderTraining
from tbrnet.features.errors import OptionError

FLIP = 0.55  # TBRNet's share


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults fine-tune a whole pretrained network, as on a GPU."""

    epochs: int = 30
    draws: int = 4  # segments from each video in an epoch
    patience: int = 8
    batch_size: int = 32
    accumulate: int = 1
    optimiser: str = "adamw"
    schedule: str = "cosine"  # or the papers': "decay", "plateau"
    learning_rate: float = 4e-5
    bare_share: float = 1.0  # of that rate, for convolutions with no batch norm after them
    frozen_stages: int = 0
    train_dense: bool = True  # fc6 and fc7
    train_statistics: bool = False  # batch norm's
    dropout: float = 0.5  # before the classifiers
    inner_dropout: float = 0.0  # between fc6 and fc7
    undropped: str = ""  # a classifier that has no dropout
    label_smoothing: float = 0.1
    zoom: float = 0.25  # a crop covers up to this share less of each side
    flip: float = 0.0  # the share of crops that are mirrored
    val_segments: int = 4
    seed: int = 0
    use_labels: bool = True


def recipe_for(
    training: EncoderTraining, architecture: str, is_pretrained: bool, device_type: str
) -> Recipe:
    recipe = Recipe()
    if training.preset == "paper":
        recipe = Recipe(epochs=100, draws=12, patience=10, optimiser="sgd", learning_rate=0.01)
        recipe = replace(recipe, train_statistics=True, dropout=0.8, label_smoothing=0.0, zoom=0.0)
        recipe = replace(recipe, schedule="decay", inner_dropout=0.8, val_segments=12)
        if architecture == "stinp":
            recipe = replace(recipe, schedule="plateau", batch_size=64, undropped="spatial")
    elif training.preset == "tiny":
        recipe = Recipe(epochs=3, batch_size=16, learning_rate=2e-3, dropout=0.0, val_segments=2)
        recipe = replace(recipe, train_statistics=not is_pretrained)
    elif not is_pretrained:
        recipe = Recipe(epochs=60, patience=15, learning_rate=1e-3, train_statistics=True)
    elif architecture == "stinp":
        # At the ResNets' own rate, T soon gives every flow the same features.
        recipe = Recipe(learning_rate=2e-4, bare_share=0.01)
        if device_type == "cpu":
            recipe = replace(recipe, epochs=6, draws=1, batch_size=8, val_segments=1)
            recipe = replace(recipe, frozen_stages=4, learning_rate=1e-3)
    elif device_type == "cpu":
        recipe = Recipe(epochs=8, batch_size=16, frozen_stages=3, train_dense=False)
    if training.mirror or (training.mirror is None and training.preset == "paper"):
        recipe = replace(recipe, flip=FLIP)
    given = training.given()
    recipe = replace(recipe, **{f.name: given[f.name] for f in fields(recipe) if f.name in given})
    if not recipe.use_labels and training.teacher is None:
        raise OptionError("--no-use-labels needs a --teacher.")
    return recipe
