"""Where to roll back to. Pure functions over an alias's history."""

from collections.abc import Sequence
from dataclasses import replace

from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.store.models.aliases import Version


def rolled_back(history: Sequence[Version]) -> set[str]:
    """The checkpoints that a rollback took out of use, and that no later one returned to."""
    found: set[str] = set()
    for entry in history:
        if entry.action == "rollback" and entry.previous_checkpoint_uri:
            found = (found | {entry.previous_checkpoint_uri}) - {entry.checkpoint_uri}
    return found


def roll_back(history: Sequence[Version], to_version: int | None, *, hold: bool) -> Version:
    """The next entry. Without a version, each rollback goes one champion further back, never to a rolled-back one."""
    if not history:
        raise ConfigurationError("Nothing was ever promoted to this alias, so there is nothing to roll back.")
    champion = history[-1]
    if to_version is None:
        to_version, refused = champion.parent, {*rolled_back(history), champion.checkpoint_uri}
        while to_version is not None and history[to_version - 1].checkpoint_uri in refused:
            to_version = history[to_version - 1].parent
        if to_version is None:
            raise ConfigurationError(f"There is no champion before version {champion.version} to return to.")
    if to_version > len(history):
        raise ConfigurationError(f"to_version is {to_version}, but the alias has versions 1 to {len(history)}.")
    return replace(
        history[to_version - 1],
        version=len(history) + 1,
        action="rollback",
        previous_checkpoint_uri=champion.checkpoint_uri,
        hold=hold or champion.hold,
        returned_to=to_version,
        comparisons=[],
        comparisons_uri=None,
    )
