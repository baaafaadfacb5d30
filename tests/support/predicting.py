"""Checkpoints with a real dataset behind them, and the prediction job's own stages in this process.

The models have no weights to learn: what matters is which rows reach them. tests/models/test_serving.py runs the
same code on the real services.
"""

import uuid
from types import SimpleNamespace

import pyarrow as pa
import torch

from airflow_provider_rayxla import RayXLAEvaluateOperator, RayXLAPredictOperator
from airflow_provider_rayxla.cluster.trainer.model_inputs import prepared_dataset
from airflow_provider_rayxla.data.prepare.batches import to_frame
from airflow_provider_rayxla.jobs.packaging.environment import Environment
from airflow_provider_rayxla.models.cpu_model import CpuModel
from airflow_provider_rayxla.models.scoring import Scorer, model_inputs
from airflow_provider_rayxla.opening import Checkpoint
from airflow_provider_rayxla.usercode.archived_code import archived_code
from airflow_provider_rayxla.usercode.batching import Batching, make_collate
from tests.support.checkpoints import metadata
from tests.support.data import write_files
from tests.support.planning import files_of, logged, plan_of, recording
from tests.support.preprocessing import in_process_tasks, job_code

MODEL = """
import lightning, numpy as np, pandas as pd, torch
class Model(lightning.LightningModule):
    def predict_step(self, batch):
        return {predict}
{more}
"""


class Models:
    def __init__(self, preprocess):
        self.preprocess, self.storage, self.log = preprocess, preprocess.storage, ""

    def train(self, source, transform=None, predict='batch["x"]', more="", files=(), record=(), **arguments):
        """`transform` is an expression of `f`, the batch, and `predict` one of `batch`."""
        code = {"m.py": MODEL.format(predict=predict, more=more), **dict(files)}
        if transform:
            code["t.py"] = f"import numpy as np, pandas as pd\ndef transform(f, state=None):\n    return {transform}\n"
            arguments["transform"] = "t:transform"
        write_files(self.preprocess.folder / "code", code)
        self.arguments = arguments
        self.dataset = dataset = self.preprocess.open(self.preprocess(source=source, **arguments))
        store, path = dataset.store, self.preprocess.folder / "model.ckpt"
        archive = Environment.of(self.preprocess.folder, "code", {}).archive
        torch.save(
            {"state_dict": {}, "optimizer_states": [], "global_step": 0, "pytorch-lightning_version": "2.6.0"}, path
        )
        given = {"recipe": dataset.record.recipe, "contract": dataset.record.contract, "dataset_uri": dataset.uri}
        given |= {"model": "m:Model", "code_uri": store.put_bytes("code", archive.data, ".zip"), "seed": 0}
        uri = store.uri("runs", uuid.uuid4().hex, "checkpoints", "0001-000000-step-0.ckpt")
        return Checkpoint.publish(store, path, uri, metadata(**{**given, "global_batch_size": 256, **dict(record)}))

    def _rows(self, kind, checkpoint, **arguments):
        arguments = {**self.preprocess.defaults, "checkpoint": checkpoint.uri, "device": "cpu", **arguments}
        operator = recording(kind)(task_id="t", **arguments)
        operator.store_connection.storage = self.storage
        plan, store = plan_of(operator, Environment.of(self.preprocess.folder, None, {})), operator.open_store()
        files_of(operator, plan)
        self.log, function = logged(operator), checkpoint.record.recipe.preparation.transform
        driver = SimpleNamespace(store=store, update=lambda **fields: None, advanced=lambda: None)
        with job_code(store, function and function.code_uri), in_process_tasks(store):
            return plan.spec, prepared_dataset(driver, plan.spec)

    def evaluated_rows(self, checkpoint, dataset, split):
        return self._rows(RayXLAEvaluateOperator, checkpoint, dataset=dataset["dataset_uri"], split=split)[1]

    def batch(self, checkpoint, **arguments):
        spec, dataset = self._rows(RayXLAPredictOperator, checkpoint, **arguments)
        table = pa.concat_tables(dataset.to_arrow(split) for split in dataset.splits if dataset.rows(split))
        inputs = model_inputs(dataset.columns, spec.keep_columns, collated=bool(spec.model.collate))
        collate = make_collate(spec.model, archived_code(self.storage, checkpoint.record.code_uri))
        model, batching = CpuModel(checkpoint), Batching(0, 0, collate)

        def step(given, first):
            return model.predict(batching(given, training=False, epoch=0, step=first))

        scorer = Scorer(step, checkpoint.record.contract, spec.global_batch_size, pad=False)
        return to_frame(scorer(table, inputs, spec.keep_columns))
