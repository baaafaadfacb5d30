from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from airflow_provider_rayxla.errors import ConfigurationError, RejectedError
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.models.aliases import Alias
from airflow_provider_rayxla.store.models.measured import Measured
from airflow_provider_rayxla.store.models.promotion import Rules, promote, ranked
from airflow_provider_rayxla.store.models.rollback import roll_back
from airflow_provider_rayxla.store.root import Store

RULES = Rules("auc", "max")


def measured(name, auc, dataset="today", split="test", day=2):
    return Measured(name, {"auc": auc}, dataset, split, f"2026-01-0{day}T00:00:00+00:00")


def history_of(*names):
    history = []
    for index, name in enumerate(names):
        history.append(promote(history, measured(name, 0.7 + index / 100), None, RULES)[0])
    return history


@pytest.mark.parametrize(
    ("candidate", "rules", "words"),
    [
        (measured("b", 0.71), {}, None),
        (measured("b", 0.7), {}, "auc 0.7 against the champion's 0.7: it is not better"),
        (measured("b", 0.69), {"metric_mode": "min"}, None),
        (measured("b", 0.71), {"min_improvement": 0.01}, None),
        (measured("b", 0.71), {"min_improvement": 0.02}, "not better by 0.02"),
        (measured("b", 0.71), {"threshold": 0.8}, "threshold of 0.8"),
        (measured("b", None), {}, "not a number"),
        (measured("b", float("nan")), {}, "not a number"),
        (measured("b", 0.9, day=1), {}, "allow_older"),
        (measured("b", 0.9, day=1), {"allow_older": True}, None),
        (measured("a", 0.9), {}, "champion already"),
    ],
)
def test_promote_or_reject(candidate, rules, words):
    history = history_of("a")

    if words:
        with pytest.raises(RejectedError, match=words):
            promote(history, candidate, None, replace(RULES, **rules))
    else:
        entry, _ = promote(history, candidate, None, replace(RULES, **rules))
        assert (entry.version, entry.checkpoint_uri, entry.previous_checkpoint_uri) == (2, "b", "a")


@pytest.mark.parametrize(
    ("candidate", "baseline", "words"),
    [
        (measured("b", 0.9, dataset="tomorrow"), None, "pass the result as baseline"),
        (measured("b", 0.9, split="val"), None, "pass the result as baseline"),
        (measured("b", 0.9, dataset="tomorrow"), measured("a", 0.5), "same dataset and split"),
        (
            measured("b", 0.9, dataset="tomorrow"),
            measured("former", 0.5, dataset="tomorrow"),
            "Another run has changed",
        ),
    ],
)
def test_only_like_is_compared_with_like(candidate, baseline, words):
    with pytest.raises(ConfigurationError, match=words):
        promote(history_of("a"), candidate, baseline, RULES)


def test_the_baseline_counts_and_not_what_the_champion_once_scored():
    candidate, baseline = measured("b", 0.6, dataset="tomorrow"), measured("a", 0.5, dataset="tomorrow")

    assert promote(history_of("a"), candidate, baseline, RULES)[1] == "auc 0.6 against the champion's 0.5"


def test_the_best_of_a_sweep_is_never_nan_and_all_share_their_data():
    sweep = [measured("a", float("nan")), measured("b", 0.6), measured("c", 0.8)]

    assert [ranked(sweep, Rules("auc", mode))[0].checkpoint_uri for mode in ("max", "min")] == ["c", "b"]
    with pytest.raises(ConfigurationError, match="different data"):
        ranked([*sweep, measured("d", 0.9, split="val")], RULES)


def test_rollbacks_go_further_back_and_what_was_rolled_back_is_not_promoted_again():
    history = history_of("a", "b", "c")
    for expected in "ba":
        history.append(roll_back(history, None, hold=False))
        assert history[-1].checkpoint_uri == expected

    with pytest.raises(ConfigurationError, match="no champion before"):
        roll_back(history, None, hold=False)
    with pytest.raises(RejectedError, match="was rolled back"):
        promote(history, measured("c", 0.99), None, RULES)
    assert roll_back(history, 3, hold=False).checkpoint_uri == "c"


def test_a_hold_lasts_until_a_promotion_releases_it():
    history = history_of("a", "b", "c")
    history.append(roll_back(history, None, hold=True))
    history.append(roll_back(history, None, hold=False))

    with pytest.raises(RejectedError, match="on hold"):
        promote(history, measured("d", 0.9), None, RULES)
    assert not promote(history, measured("d", 0.9), None, replace(RULES, release_hold=True))[0].hold


@pytest.mark.parametrize("where", ["s3", "directory"])
def test_racing_runs_leave_a_history_with_no_gap_that_only_improves(s3, store, tmp_path, where):
    alias = Alias(Store(Storage(s3.client), store if where == "s3" else str(tmp_path)), "m", "production")

    def run(score):
        try:
            return alias.append(lambda history: promote(history, measured(str(score), score), None, RULES)[0])
        except RejectedError:
            return None

    with ThreadPoolExecutor(12) as pool:
        written = sorted(filter(None, pool.map(run, range(1, 25))), key=lambda entry: entry.version)

    assert alias.history() == written and alias.current().checkpoint_uri == "24"
    assert [entry.previous_checkpoint_uri for entry in written[1:]] == [entry.checkpoint_uri for entry in written[:-1]]


def test_evaluations_through_different_datamodules_are_not_alike():
    candidate, baseline = (replace(measured(name, 0.9, dataset=None), datamodule=f"of {name}") for name in "ba")

    with pytest.raises(ConfigurationError, match="same dataset and split"):
        promote(history_of("a"), candidate, baseline, RULES)
