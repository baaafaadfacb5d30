"""The arguments that ask the cluster for resources."""

from airflow_provider_rayxla.devices import get_device
from airflow_provider_rayxla.planning.arguments import (
    ENTRYPOINT_FIELDS,
    Arguments,
    as_dict,
    as_int,
    as_number,
    as_text,
    unset,
)
from airflow_provider_rayxla.protocol.shape import Shape


def entrypoint_resources(given: Arguments) -> dict[str, float]:
    """The `entrypoint_*` arguments, by Ray's names for the resources."""
    named = zip(("CPU", "GPU", "memory"), ENTRYPOINT_FIELDS, strict=False)
    amounts = {resource: (field, given[field]) for resource, field in named}
    for resource, amount in given.read("entrypoint_resources", as_dict).items():
        amounts[resource] = f"entrypoint_resources[{resource!r}]", amount
    return {name: as_number(field, amount, minimum=0) for name, (field, amount) in amounts.items() if not unset(amount)}


def worker_shape(given: Arguments, strategy: str = "ddp", *, independent: bool = False) -> Shape:
    """The workers to ask for. A combination that cannot work is refused here, before any job starts.

    `independent` workers each run on their own, as in prediction.
    """
    shape = Shape(
        device=given.read("device", as_text),
        num_workers=given.read("num_workers", as_int),
        devices_per_worker=given.optional("devices_per_worker", as_int),
        strategy=strategy,
        resources_per_worker={
            name: as_number(f"resources_per_worker[{name!r}]", amount, minimum=0)
            for name, amount in given.read("resources_per_worker", as_dict).items()
        },
        scaling_kwargs=given.read("scaling_kwargs", as_dict),
    )
    device = get_device(shape.device)
    return device.complete_independent(shape) if independent else device.complete(shape)
