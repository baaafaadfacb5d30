"""Whether a lower or a higher value of a metric is better, where the task does not say."""

import re
from collections.abc import Mapping

from airflow_provider_rayxla.protocol.checkpoint import CheckpointMetadata
from airflow_provider_rayxla.protocol.errors import ConfigurationError

MODES = ("min", "max")

_LOWER = "loss error err mse rmse mae mape smape wmape msle rmsle nll logloss bce entropy perplexity ppl wer cer brier"
_HIGHER = "accuracy acc auc auroc aucroc rocauc auprc aupr f1 f1score fbeta r2 precision recall iou miou jaccard mcc"
_HIGHER += " ndcg mrr bleu rouge psnr ssim"
_BY_WORD = {**dict.fromkeys(_LOWER.split(), "min"), **dict.fromkeys(_HIGHER.split(), "max")}
# Words that say where a metric was measured or which variant it is. They do not affect its direction.
_NEUTRAL = re.compile(
    "train|training|val|valid|validation|test|eval|dev|holdout|epoch|step|total|mean|avg|average|macro|micro|weighted"
    "|balanced|binary|multiclass|multilabel|roc|pr|root|squared|absolute|abs|percentage|log|cross|score|rate|metrics?"
)
# A name that ends in `loss` is minimized whatever comes before, as in `kl_loss`. These words are the exceptions: they
# can change the meaning, as in `neg_loss` or `loss_ratio`.
_CHANGING = re.compile(
    r"neg\w*|minus|inv\w*|reciprocal|delta|diff\w*|gap|drop|gain|change|reduc\w*|decreas\w*|improv\w*|saved|avoided"
    r"|relative|rel|ratio|skill|no|not|non|in|of|over|per|vs|to|from|\d+"
)


def by_name(metric: str) -> str | None:
    """The direction of a metric whose name is unambiguous, such as `val_loss` or `test/top5_acc`, or else None."""
    if re.search(r"(^|[^A-Za-z0-9])-", metric):
        return None
    name = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", metric).lower()
    name = re.sub(r"/dataloader_idx_\d+|(?<![a-z])top[_-]?(\d+|k)|(@|_at_|_)(\d+|k)$", "_", name)
    words = [word for word in re.findall(r"[^\W_]+", name) if not _NEUTRAL.fullmatch(word)]
    if words[-1:] == ["loss"]:
        words = [word for word in words if word in _BY_WORD or _CHANGING.fullmatch(word)]
    modes = {_BY_WORD.get(word) for word in words}
    return modes.pop() if len(modes) == 1 else None


def recorded(record: CheckpointMetadata | None, metric: str) -> dict[str, str]:
    """The directions that a checkpoint's training recorded for the metric, by their source.

    A checkpoint without `scoring` is from an earlier release, where "min" may only have been the default. So only its
    "max" is trusted.
    """
    if record and record.scoring:
        return record.scoring.directions.get(metric, {})
    return {"training": "max"} if record and (record.monitor, record.metric_mode) == (metric, "max") else {}


def with_name(metric: str, known: Mapping[str, str]) -> dict[str, str]:
    mode = by_name(metric)
    return {**known, "its name": mode} if mode else dict(known)


def settle(metric: str, known: Mapping[str, str]) -> str:
    """The direction on which the metric's name and all `known` sources agree. Raises if there is none."""
    said = with_name(metric, known)
    if len(modes := set(said.values())) == 1:
        return modes.pop()
    disagreement = ", ".join(f"{who} says {mode}" for who, mode in said.items())
    raise ConfigurationError(
        f"It is not known whether a lower or a higher {metric!r} is better{f': {disagreement}' if said else ''}. "
        f"Give this task metric_mode='min' or metric_mode='max', or for a guard metric_mode={{{metric!r}: ...}}."
    )
