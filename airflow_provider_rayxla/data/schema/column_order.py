"""Remembering the order in which a recipe first saw a set of raw columns.

A transform may pick columns by position, so it must keep getting that order when later files have another.
"""

from dataclasses import replace

from airflow_provider_rayxla.protocol.codec import digest
from airflow_provider_rayxla.protocol.contract import RawColumn
from airflow_provider_rayxla.protocol.dataset import Recipe
from airflow_provider_rayxla.store import keys
from airflow_provider_rayxla.store.backends.storage import in_parallel
from airflow_provider_rayxla.store.datasets.cache import read_entry
from airflow_provider_rayxla.store.root import Store


class ColumnOrder:
    def __init__(self, store: Store, recipe: Recipe) -> None:
        # The key leaves out the fitted state. Fitting again must not change the order, and `fit` needs the order before
        # there is a state.
        self.store, self._key = store, keys.recipe_key(store, replace(recipe.with_state(None), feature_columns=[]))
        self._orders: dict[str, list[str]] = {}

    def _uri(self, names: list[str]) -> str:
        return self.store.uri("index", "columns", f"{digest([self._key, sorted(names)])}.json")

    def sorted(self, columns: list[RawColumn], *, remember: bool = True) -> list[RawColumn]:
        by_name = {column.name: column for column in columns}
        uri = self._uri(list(by_name))
        if uri not in self._orders:
            new = remember and self.store.create(uri, "columns", {"order": list(by_name)})
            first = None if new else self.store.read(uri, "columns")
            self._orders[uri] = first["order"] if first else list(by_name)
        return [by_name[name] for name in self._orders[uri]]

    def all(self) -> list[list[str]]:
        """Return the order of each set of columns that the recipe has seen."""
        uris = [entry.uri for entry in self.store.storage.list(self.store.uri("index", "columns", ""))]
        bodies = in_parallel(lambda uri: read_entry(self.store, uri, "columns"), uris)
        return [
            body["order"] for uri, body in zip(uris, bodies, strict=True) if body and self._uri(body["order"]) == uri
        ]
