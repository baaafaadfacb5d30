"""The `{name}`s in a script's arguments, which stand for local paths."""

import re
from collections.abc import Mapping, Sequence

DATASET = "dataset"

# Not Hydra's `${name}`.
_PLACEHOLDER = re.compile(r"(?<!\$)\{([^{}]+)\}")


def named_in(script: Sequence[str]) -> set[str]:
    return {name for argument in script[1:] for name in _PLACEHOLDER.findall(argument)}


def filled(script: Sequence[str], paths: Mapping[str, str]) -> list[str]:
    """Other braces are the script's own, as in a checkpoint's `filename`."""
    return [script[0], *(_PLACEHOLDER.sub(lambda found: paths.get(found[1], found[0]), one) for one in script[1:])]
