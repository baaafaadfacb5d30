"""Training, evaluation, promotion and batch prediction, with each operator's own planning and each job's own work.

The workers are plain processes, as in ranks.py, and the store is a folder.
"""

import uuid

import pandas as pd

from airflow_provider_rayxla import PromoteCheckpointOperator, RayXLAEvaluateOperator, RayXLAPredictOperator
from airflow_provider_rayxla.jobs.packaging.environment import Environment
from airflow_provider_rayxla.protocol.codec import to_json
from tests.released.task_instance import TaskInstance
from tests.support import loop_workers
from tests.support.planning import plan_of, recording
from tests.support.training import Trainings


class Loop:
    def __init__(self, groups, folder):
        self.groups, self.folder = groups, folder
        self.root = str(folder / "store")
        self.store = {"store": self.root, "aws_conn_id": None}

    def train(self, working_dir, model, shape="cpu-1-worker", **options):
        """`model` is a class, or a script with its arguments."""
        strategy, ranks = self.groups(shape)
        train = Trainings(self.root, ranks, strategy)
        if not isinstance(model, str):
            model, options["script"] = model[0], [str(word) for word in model]
        return train(model, code_uri=train.archive(working_dir), **options)

    def _run(self, kind, work, shape, working_dir=None, **arguments):
        ranks = self.groups(shape)[1]
        device, workers, devices, *_ = ranks.settings
        operator = recording(kind)(
            task_id="t",
            device=device,
            num_workers=workers,
            devices_per_worker=devices if devices > 1 else None,
            **self.store,
            **arguments,
        )
        plan = plan_of(operator, Environment.of(self.folder, working_dir, {}))
        if plan.ready:
            return to_json(plan.ready)
        for uri, content in plan.uploads.items():
            operator.open_store().put(uri, content)
        archive = plan.environment.archive
        code_uri = archive and operator.open_store().put_bytes("code", archive.data, ".zip")
        return ranks.run(work, self.root, code_uri, plan.spec, uuid.uuid4().hex)[0]

    def evaluate(self, checkpoint, shape="cpu-1-worker", **arguments):
        return self._run(RayXLAEvaluateOperator, loop_workers.evaluate, shape, checkpoint=checkpoint, **arguments)

    def prediction(self, checkpoint, shape="cpu-1-worker", **arguments):
        return self._run(RayXLAPredictOperator, loop_workers.predict, shape, checkpoint=checkpoint, **arguments)

    def predict(self, checkpoint, shape="cpu-1-worker", **arguments):
        result = self.prediction(checkpoint, shape, **arguments)
        frame = pd.read_parquet(result["predictions_uri"])
        assert len(frame) == result["rows"]
        return frame

    def promote(self, candidate, metric, **arguments):
        given = {"model_name": "m", "candidate": candidate, "metric": metric, **self.store, **arguments}
        return TaskInstance(self.folder, "run").execute(PromoteCheckpointOperator(task_id="task", **given))
