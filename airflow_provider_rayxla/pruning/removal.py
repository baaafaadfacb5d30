"""Deleting what has not been used for a while. What is still needed, and what this package did not write, stays."""

import logging
import time

from airflow_provider_rayxla.protocol.errors import StoreAccessError
from airflow_provider_rayxla.pruning.survey import ALIVE_SECONDS, DATA, Survey
from airflow_provider_rayxla.store.backends.base import Entry
from airflow_provider_rayxla.store.backends.storage import in_parallel
from airflow_provider_rayxla.store.root import Store


def prune(store: Store, older_than: float, *, list_only: bool = False) -> list[Entry]:
    """Remove what has not been used for `older_than` seconds, and return it."""
    cutoff = time.time() - older_than
    first = Survey(store, cutoff).deletions()
    to_delete = [entry for stage in first.stages for entry in stage]
    if to_delete and not list_only:
        with store.usage.announcing(entry.uri for entry in to_delete) as check_notice:

            def delete(entry: Entry) -> None:
                check_notice()
                store.storage.delete([entry.uri])

            # A task may have started to use something between the first survey and the notice that announces this
            # pruning. So survey again, and delete only what both surveys found unused.
            announced, to_delete = set(to_delete), []
            for stage in Survey(store, cutoff, first.kept).deletions().stages:
                in_parallel(delete, going := [entry for entry in stage if entry in announced])
                to_delete += going
    return [*to_delete, *_abandoned_uploads(store, min(cutoff, time.time() - ALIVE_SECONDS), abort=not list_only)]


def _abandoned_uploads(store: Store, cutoff: float, *, abort: bool) -> list[Entry]:
    """Return the unfinished uploads that are older than `cutoff`, and with `abort` remove them."""
    backend, prefix, found = store.storage.backend(store.root), store.uri(""), []
    try:
        for upload in list(backend.unfinished(prefix)):
            if upload.modified < cutoff and _is_our_upload(upload.uri.removeprefix(prefix)):
                if abort:
                    backend.abort(upload)
                found.append(upload)
    except StoreAccessError as error:
        logging.getLogger(__name__).warning(
            "[rayxla] Unfinished uploads are left alone. A lifecycle rule on the bucket can remove them. %s", error
        )
    return found


def _is_our_upload(path: str) -> bool:
    return bool(DATA.fullmatch(path)) or path.endswith((".rayxla-partial", "/predictions.parquet"))
