"""Pruning the store."""

from collections.abc import Sequence
from typing import Any

from airflow_provider_rayxla.execution.failures import as_task_failure
from airflow_provider_rayxla.operators.base import Duration
from airflow_provider_rayxla.operators.store_base import BaseStoreOperator
from airflow_provider_rayxla.planning import arguments
from airflow_provider_rayxla.protocol.codec import Json


class PruneStoreOperator(BaseStoreOperator):
    """Removes runs, cache entries, archives and abandoned uploads that were not used for `older_than`.

    Returns `deleted_objects` and `deleted_bytes`. With `list_only`, they count what would be removed.

    :param older_than: [Remove](pruning.md#pruning) what was neither written nor used for this duration.
    :param list_only: Log what would be removed, and remove nothing.
    """

    template_fields: Sequence[str] = ("older_than", "list_only", *BaseStoreOperator.template_fields)

    def __init__(self, *, older_than: Duration, list_only: bool | str = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.older_than = older_than
        self.list_only = list_only

    def execute(self, context: Any) -> Json:
        from airflow_provider_rayxla.pruning.removal import prune
        from airflow_provider_rayxla.store.backends.base import format_bytes

        with as_task_failure(context):
            list_only = arguments.as_bool("list_only", self.list_only)
            entries = prune(self.open_store(), arguments.as_seconds("older_than", self.older_than), list_only=list_only)
        verb, size = "Would delete" if list_only else "Deleted", sum(entry.size for entry in entries)
        self.log.info("%s", f"::group::{verb}")
        for entry in entries:
            self.log.info("%s (%s)", entry.uri, format_bytes(entry.size))
        self.log.info("::endgroup::")
        self.log.info("[rayxla] %s %s objects, %s.", verb, len(entries), format_bytes(size))
        return self.returning(context, {"deleted_objects": len(entries), "deleted_bytes": size})
