"""The evaluation job's driver: it prepares each model's rows, has the workers score them, and writes the report."""

from airflow_provider_rayxla.cluster.evaluate import results, subsets
from airflow_provider_rayxla.cluster.runtime.driver import Driver
from airflow_provider_rayxla.cluster.runtime.workers import Work, Workers
from airflow_provider_rayxla.cluster.trainer import model_inputs
from airflow_provider_rayxla.protocol.codec import from_json
from airflow_provider_rayxla.protocol.evaluate import EvaluateResult, EvaluateSpec, ScoredModel
from airflow_provider_rayxla.store.datasets.dataset import Dataset

# What the workers get for one model.
Assignment = tuple[model_inputs.Payload[ScoredModel], list[subsets.Subset]]


def _import_work() -> Work:
    from airflow_provider_rayxla.cluster.evaluate.worker import work

    return work


def _rows_of(driver: Driver, spec: ScoredModel) -> tuple[Dataset | None, list[subsets.Subset]]:
    dataset = model_inputs.prepared_dataset(driver, spec, spec.asked.split)
    if spec.predictor and dataset:
        model_inputs.check_fits_at_once(dataset, [spec.asked.split], "Evaluate on a smaller split.")
    return dataset, subsets.of_dataset(dataset, spec) if dataset and not spec.model.reads_dataset else []


def run(driver: Driver) -> EvaluateResult:
    spec = from_json(EvaluateSpec, driver.spec.params)
    models: list[ScoredModel] = [spec, spec.baseline] if spec.baseline else [spec]
    # This comes before any worker is asked for, so that too many slices are refused at once.
    rows = [_rows_of(driver, model) for model in models]

    def assignments() -> list[Assignment]:
        # The candidate comes last, so that the job's progress names it.
        pairs = reversed(list(zip(models, rows, strict=True)))
        found = [(model_inputs.payload(driver, model, dataset), chosen) for model, (dataset, chosen) in pairs]
        return found[::-1]

    scored = Workers(driver, spec.shape, may_be_alone=True).run(_import_work, assignments)
    return results.publish(driver.store, *scored)
