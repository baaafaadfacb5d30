"""The `{name}` placeholders in a training script's arguments, which are replaced by local paths."""

import re
from collections.abc import Mapping, Sequence

DATASET = "dataset"

# Does not match `${name}`, which is Hydra's syntax.
_PLACEHOLDER = re.compile(r"(?<!\$)\{([^{}]+)\}")


def named_in(script: Sequence[str]) -> set[str]:
    return {name for argument in script[1:] for name in _PLACEHOLDER.findall(argument)}


def filled(script: Sequence[str], paths: Mapping[str, str]) -> list[str]:
    """Replace the placeholders that are in `paths`. Other braces stay, such as `{epoch}` in a checkpoint's name."""
    return [script[0], *(_PLACEHOLDER.sub(lambda found: paths.get(found[1], found[0]), one) for one in script[1:])]
