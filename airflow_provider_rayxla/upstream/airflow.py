"""The private names and the patches of Airflow that the `rayxla` command needs. Operators need none of them.

Importing this module does not import Airflow, which reads its settings when it is first imported.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from airflow_provider_rayxla.upstream.patching import replaced


def use_airflow_database() -> None:
    """Let a command read Airflow's connections. Call it before anything imports Airflow.

    Outside a task, the SDK looks in Airflow's database only if this private variable is set, as Airflow's CLI sets it.
    """
    os.environ.setdefault("_AIRFLOW_PROCESS_CONTEXT", "server")
    os.environ.setdefault("AIRFLOW__LOGGING__LOGGING_LEVEL", "ERROR")


def around_rendering(before: Callable[[Any], None], after: Callable[[Any], None]) -> AbstractContextManager[None]:
    """Within the block, call `before` and `after` with each task whose templates are rendered.

    A mapped task becomes an operator only just before it runs. This private method is the only one that is called at
    that point for both mapped and plain tasks.
    """
    from airflow.sdk import BaseOperator

    render = BaseOperator._do_render_template_fields

    def render_between(task: Any, *args: Any, **kwargs: Any) -> None:
        before(task)
        render(task, *args, **kwargs)
        after(task)

    return replaced(BaseOperator, "_do_render_template_fields", render_between)


@contextmanager
def logging_to(logger: object, operator_classes: Iterable[type]) -> Iterator[None]:
    """Within the block, these operators have `logger` as their `log`, a property that an instance cannot set."""
    with ExitStack() as undo:
        for operator_class in operator_classes:
            undo.enter_context(replaced(operator_class, "log", logger))
        yield
