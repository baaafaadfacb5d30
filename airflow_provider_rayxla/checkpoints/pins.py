"""Pins, which keep a promoted checkpoint from being removed.

A pin tells the checkpoint's run, and any other store that holds something the model needs, about the promotion. The
alias's own store needs no pin, because its pruning reads the aliases.
"""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.protocol.codec import Json, digest, to_json
from airflow_provider_rayxla.protocol.errors import ConfigurationError, RayXLAError, StoreAccessError
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.models.aliases import Alias, Version
from airflow_provider_rayxla.store.root import Store

CHECKPOINT_STEM = r"runs/[^/]+/checkpoints/\d{4,}-\d{6,}-step-\d+"
_CHECKPOINT = re.compile(rf"(.+)/{CHECKPOINT_STEM}\.(ckpt|sharded)")
_NEED = re.compile(r"(.+)/(code|states|datasets|uploads)/[0-9a-f]{32}(\.\w+|/.*)")


@dataclass(frozen=True)
class Pin:
    """The document `pins/<hash>.json`.

    It says that the alias entry at `entry_uri`, in the store `alias_store`, needs this store's objects in `needs`.
    """

    alias_store: str
    entry_uri: str
    checkpoint_name: str
    needs: list[str]

    def is_void(self, storage: Storage) -> bool:
        """True only if that version of the alias names another checkpoint. An unreadable store keeps its pin."""
        with suppress(RayXLAError):
            entry = Store(storage, self.alias_store).read(self.entry_uri, "alias")
            return entry is not None and not entry["checkpoint_uri"].endswith(self.checkpoint_name)
        return False


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from strings_in(item)


def model_needs(metadata: Json) -> list[str]:
    """Strings that include every URI that a model needs to load, predict and be evaluated.

    A model that a script built also needs its dataset, because the script runs again to load it.
    """
    keys = ["code_uri", "object_args", "state_uri", "recipe", "training_rows_uri"]
    if metadata.get("script") and not metadata.get("predictor"):
        keys.append("dataset_uri")
    contract = metadata.get("contract") or {}
    return list(strings_in([*map(metadata.get, keys), contract.get("proof_uri"), contract.get("profiles_uri")]))


def run_pin_uri(checkpoint_uri: str) -> str:
    run, _, name = checkpoint_uri.rpartition("/checkpoints/")
    return f"{run}/pins/{name}.json"


def pin(alias: Alias, entry: Version, *, only_here: bool = False) -> None:
    """Protect all that the model needs from pruning, and from its run's clean-up, before writing `entry`."""
    storage, uri = alias.store.storage, entry.checkpoint_uri
    if (ours := _CHECKPOINT.fullmatch(uri)) is None:
        Checkpoint.open(storage, uri)
        return
    home = Store(storage, ours[1])
    home.mark_used(uri)
    home.create(run_pin_uri(uri), "pin", {"alias": str(alias)})
    checkpoint = Checkpoint.open(storage, uri)
    checkpoint.own_record()
    by_store = {home.root: [uri]}
    for need in filter(None, map(_NEED.fullmatch, dict.fromkeys(model_needs(checkpoint.metadata)))):
        by_store.setdefault(need[1], []).append(need[0])
    for root, needs in by_store.items():
        store = Store(storage, root)
        pinned = Pin(alias.store.root, alias.entry_uri(entry.version), uri.removeprefix(home.root), needs)
        if root == home.root or not only_here:
            _hold(store, pinned, needs if root != home.root else [], pins=root != alias.store.root)


def _hold(store: Store, pinned: Pin, unmarked: list[str], *, pins: bool) -> None:
    try:
        for uri in unmarked:
            store.mark_used(uri)
        if pins:
            store.write(store.uri("pins", f"{digest(to_json(pinned))}.json"), "pin", to_json(pinned))
    except StoreAccessError as error:
        logging.getLogger(__name__).warning(
            "[rayxla] The model needs objects of %s, and a pruning of that store may remove them. %s", store.root, error
        )
        return
    for uri in unmarked:
        if not (any(store.storage.list(uri)) if uri.endswith("/") else store.storage.stat(uri)):
            raise ConfigurationError(f"The model would not load, since {uri} has been pruned. Train it again.")
