"""What runs in each worker's process, however that was started."""

from collections.abc import Callable
from typing import Any

from airflow_provider_rayxla.cluster.runtime.failures import is_peer_gone
from airflow_provider_rayxla.cluster.runtime.mailbox import Link
from airflow_provider_rayxla.devices import versions
from airflow_provider_rayxla.distributed import process
from airflow_provider_rayxla.protocol.codec import Json
from airflow_provider_rayxla.upstream.lightning import old_imports
from airflow_provider_rayxla.usercode import building

# What each rank runs: `work(link, payload)`.
Work = Callable[[Link, Any], Any]


def worker_main(config: Json) -> None:
    """`config` holds only references and names, since Ray unpickles it before the backend."""
    link = Link(config["mailbox"], process.current().rank)
    try:
        process.start()
        old_imports.redirect()
        building.import_all(config["imports"])
        link.tick()
        with process.importing():
            function: Work = config["import_work"]()
        result = function(link, link.payload())
        link.on_exit = None
        link.update(versions=versions.imported())
        if link.rank == 0:
            link.finish(result)
    except BaseException as error:
        # Ray Train would restart the workers after any exception. That is right only when one of them was lost.
        if is_peer_gone(error):
            raise
        link.fail(building.as_typed(error, rank=link.rank))
