"""The keys that each operator's result had in the release. A test that has a real result checks it here."""

_ALIAS = {"checkpoint_uri", "previous_checkpoint_uri", "version"}

RESULT_KEYS = {
    "RayJobOperator": {"job_id"},
    "RayPreprocessOperator": {
        *("dataset_uri", "state_uri", "cache", "rows_by_split", "files_processed", "files_reused", "job_id")
    },
    "RayXLATrainOperator": {
        *("checkpoint_uri", "last_checkpoint_uri", "metrics", "epoch", "step", "resumed_from_step"),
        *("run_uri", "dataset_uri", "job_id"),
    },
    "RayXLAEvaluateOperator": {"metrics", "rows", "checkpoint_uri", "dataset_uri", "split", "job_id"},
    "RayXLAPredictOperator": {"predictions_uri", "rows", "checkpoint_uri", "job_id"},
    "PromoteCheckpointOperator": _ALIAS,
    "RollbackModelOperator": _ALIAS,
    "PruneStoreOperator": {"deleted_objects", "deleted_bytes"},
}


def missing_keys(operator_name, result):
    return RESULT_KEYS[operator_name] - set(result)
