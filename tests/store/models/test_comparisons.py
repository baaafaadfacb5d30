"""What a promotion must know before two scores may decide: the metric, its direction and its batches."""

from dataclasses import replace

import pytest

from airflow_provider_rayxla.errors import ConfigurationError, RejectedError
from airflow_provider_rayxla.planning.promote import Scores, read_metric_mode
from airflow_provider_rayxla.protocol.scoring import Batches, Scoring
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.models.directions import by_name
from airflow_provider_rayxla.store.models.measured import Measured
from airflow_provider_rayxla.store.models.promotion import Rules, promote, ranked
from airflow_provider_rayxla.store.root import Store
from tests.support.checkpoints import publish

NAMES = {
    "min": "loss val_loss Loss/val valLoss test/rmse val_kl_loss loss_epoch val_loss/dataloader_idx_1 error_rate "
    "mean_absolute_error val_cross_entropy log_loss top5_error",
    "max": "auc test_auc val-acc roc_auc_score val/top_1_acc f1 val_f1_macro r2 ndcg@10 val_BinaryAccuracy recall_at_5",
    None: "score val_score neg_mse neg_log_loss loss_reduction auc_loss acc_gap -loss 1-auc val_1_minus_acc 1/loss "
    "accuracy_std loss_scale drop_in_loss glossary vacancy rmse_skill minutes_off",
}


def measured(name, value, metric="test_auc", **more):
    return Measured(name, {metric: value}, "today", "test", **more)


def champion(value, metric="test_auc", mode="max", **more):
    return [promote([], measured("a", value, metric, **more), None, Rules(metric, mode))[0]]


@pytest.mark.parametrize("mode", NAMES)
def test_only_a_name_beyond_doubt_has_a_direction(mode):
    assert [name for name in NAMES[mode].split() if by_name(name) != mode] == []


@pytest.mark.parametrize("metric", ["test_auc", "score"])
def test_a_worse_candidate_does_not_replace_a_champion_that_was_promoted_with_max(metric):
    history = champion(0.91, metric)

    with pytest.raises(RejectedError, match="not better"):
        promote(history, measured("b", 0.55, metric), None, Rules(metric))
    history.append(promote(history, measured("c", 0.92, metric), None, Rules(metric))[0])
    assert promote(history, measured("d", 0.93, metric), None, Rules(metric))[0].metric_mode == "max"


def test_the_min_of_an_earlier_release_says_nothing():
    for metric in ("test_auc", "score"):
        history = [replace(champion(0.5, metric, "min")[0], direction_known=False)]
        if metric == "test_auc":
            assert promote(history, measured("b", 0.9), None, Rules(metric))[0].metric_mode == "max"
        else:
            with pytest.raises(ConfigurationError, match="metric_mode='min' or"):
                promote(history, measured("b", 0.1, metric), None, Rules(metric))


def test_sources_that_disagree_are_named_and_the_task_overrules_them():
    candidate = measured("b", 0.9, directions={"test_auc": {"torchmetrics": "min"}})

    with pytest.raises(ConfigurationError, match="torchmetrics for the candidate says min, its name says max"):
        promote([], candidate, None, Rules("test_auc"))
    assert promote([], candidate, None, Rules("test_auc", "min"))[0].metric_mode == "min"


def test_the_best_of_several_needs_a_direction_too():
    assert ranked([measured("a", 0.6), measured("b", 0.8)], Rules("test_auc"))[0].checkpoint_uri == "b"
    with pytest.raises(ConfigurationError, match="metric_mode"):
        ranked([measured("a", 0.6, "score"), measured("b", 0.8, "score")], Rules("score"))


def test_metric_mode_may_be_a_dict_by_metric():
    assert [read_metric_mode("{'gain': 'max'}", name) for name in ("gain", "loss")] == ["max", None]
    with pytest.raises(ConfigurationError, match="one of min, max"):
        read_metric_mode({"other": "maximum"}, "gain")


def test_a_metric_that_was_never_logged_fails_and_lists_the_names():
    has, lacks, rules = measured("b", 0.1, "val_loss"), measured("a", 0.2, "test_loss"), Rules("val_loss")
    words = "Its metrics are: 'test_loss'"

    with pytest.raises(ConfigurationError, match=f"the candidate.*{words}"):
        promote([], lacks, None, rules)
    with pytest.raises(ConfigurationError, match=f"candidate 2.*{words}"):
        ranked([has, lacks], rules)
    with pytest.raises(ConfigurationError, match=f"the baseline.*{words}"):
        promote(champion(0.2, "test_loss", "min"), has, lacks, replace(rules, threshold=0))


def test_a_champion_without_a_number_is_replaced_only_by_a_candidate_that_passes_a_threshold():
    history, baseline = champion(0.9), measured("a", None)

    with pytest.raises(ConfigurationError, match="Give a threshold"):
        promote(history, measured("b", 0.1), baseline, Rules("test_auc"))
    assert promote(history, measured("b", 0.8), baseline, Rules("test_auc", threshold=0.7))[0].version == 2


def test_even_a_metric_over_all_rows_needs_the_same_rows():
    def scoring(rows, size):
        return Scoring(Batches(rows, rows // size, size), batch_independent=["test_auc"])

    history = champion(0.7, scoring=scoring(100, 10))

    assert promote(history, measured("b", 0.8, scoring=scoring(100, 50)), None, Rules("test_auc"))[0].version == 2
    with pytest.raises(ConfigurationError, match="different rows"):
        promote(history, measured("b", 0.8, scoring=scoring(90, 10)), None, Rules("test_auc"))


def test_scores_of_an_earlier_release_are_compared_only_if_the_models_had_one_batch_size(tmp_path):
    store, scores, rules = Store(Storage(), str(tmp_path)), Scores(Storage(), ["loss"]), Rules("loss")

    def result(name, loss, batch, **more):
        uri = publish(store, store.uri("runs", name, "model.ckpt"), global_batch_size=batch)
        given = {"checkpoint_uri": uri, "metrics": {"loss": loss}, "dataset_uri": "d", "split": "test", **more}
        return scores.of_result("candidate", given)

    history = [promote([], result("a", 2, 8), None, rules)[0]]

    assert promote(history, result("b", 1, 8), None, rules, scores.of_champion)[0].version == 2
    for other in (result("c", 1, 2), result("d", 1, 8, scoring={"batches": {"rows": 9, "count": 1, "size": 9}})):
        with pytest.raises(ConfigurationError, match="an earlier release"):
            promote(history, other, None, rules, scores.of_champion)
