"""How often a promotion is wrong, in simulations with the evaluation's own blocks."""

import uuid
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from scipy import optimize, stats

from airflow_provider_rayxla.cluster.evaluate import subsets
from airflow_provider_rayxla.errors import ConfigurationError, RejectedError
from airflow_provider_rayxla.store.models import promotion
from airflow_provider_rayxla.store.models.intervals import estimate, t_quantile
from airflow_provider_rayxla.store.models.measured import Measured
from airflow_provider_rayxla.store.models.promotion import Rules

ROWS, TRIALS, NOISE = 2000, 1000, 1.5
# 200 users, some of whom have several times the rows of others.
USERS = np.sort(np.random.default_rng(0).choice(200, ROWS, p=(share := np.linspace(1, 5, 200)) / share.sum()))


def auroc(scores, labels):
    """As torchmetrics has it: 0 without a positive or a negative."""
    positives = labels.sum(1)
    above = (stats.rankdata(scores, axis=1) * labels).sum(1) - positives * (positives + 1) / 2
    return above / np.maximum(positives * (labels.shape[1] - positives), 1)


METRICS = {
    "accuracy": lambda scores, labels: ((scores > 0) == labels).mean(1),
    "loss": lambda scores, labels: np.logaddexp(0, np.where(labels, -scores, scores)).mean(1),
    "auroc": auroc,
}


class World:
    """Each trial has new rows, and two models that see the truth through noise of their own."""

    def __init__(self, *, grouped=False, trials=TRIALS, rarity=0, slices=0):
        rng = np.random.default_rng(1)

        def draw():
            own = rng.normal(size=(trials, ROWS))
            return (own + 2 * rng.normal(size=(trials, 200))[:, USERS]) / 5**0.5 if grouped else own

        self.truth, self.noises = 1.5 * draw(), [draw(), draw()]
        self.labels = self.truth + rng.logistic(size=(trials, ROWS)) > rarity
        self.regions = np.arange(ROWS) % max(slices, 1)
        self.spec = SimpleNamespace(
            intervals=True, slice_by=["region"] if slices else [], resample_by=["user"] if grouped else []
        )
        keys = pa.table({"user": USERS, "region": self.regions})
        self.subsets = subsets.choose(ROWS, keys, self.spec.slice_by, self.spec.resample_by)

    def scores(self, model, noise=NOISE):
        return self.truth + noise * self.noises[model]

    def measured(self, name, scores, *metrics):
        parts = [slice(None), *subsets.to_measure(self.subsets)]
        values = {
            one: np.array([METRICS[one](scores[:, rows], self.labels[:, rows]) for rows in parts]).T.tolist()
            for one in metrics
        }
        for trial in range(len(scores)):
            whole, *others = (
                dict(zip(metrics, own, strict=True))
                for own in zip(*(values[one][trial] for one in metrics), strict=True)
            )
            yield Measured(
                name, whole, "today", "test", evidence=subsets.evidence(self.spec, self.subsets, whole, others)
            )

    def noise_for(self, metric, errors):
        """The candidate's noise with which its true gain is so many standard errors."""
        of = partial(METRICS[metric], labels=self.labels)
        champion = of(self.scores(0))

        def excess(noise):
            gains = of(self.scores(1, noise)) - champion
            return abs(gains.mean()) / gains.std() - errors

        return optimize.brentq(excess, 0, NOISE, xtol=0.003)


def decide(champion, candidates, rules):
    history = [promotion.promote([], champion, None, Rules(rules.metric))[0]]
    try:
        return promotion.choose(history, promotion.ranked(candidates, rules), champion, rules)[1]
    except RejectedError as rejection:
        return rejection


def share_promoted(champions, candidates, rules):
    outcomes = [decide(old, [new], rules) for old, new in zip(champions, candidates, strict=True)]
    return np.mean([not isinstance(outcome, RejectedError) for outcome in outcomes])


@pytest.mark.parametrize("grouped", [False, True], ids=["independent", "grouped"])
@pytest.mark.parametrize("metric", METRICS)
def test_at_most_7_percent_of_equal_candidates_win_and_at_least_95_of_those_better_by_four_errors(metric, grouped):
    world, rules = World(grouped=grouped), Rules(metric)
    champions = list(world.measured("old", world.scores(0), metric))

    equal, better = (
        share_promoted(champions, world.measured("new", world.scores(1, noise), metric), rules)
        for noise in (NOISE, world.noise_for(metric, 4))
    )

    print(f"{metric}: {equal:.1%} and {better:.1%}")
    assert 0.02 <= equal <= 0.07 and better >= 0.95


def test_grouped_rows_that_are_resampled_one_by_one_would_promote_on_luck():
    world = World(grouped=True, trials=300)
    world.subsets = subsets.choose(ROWS)

    assert (
        share_promoted(*(world.measured(str(model), world.scores(model), "loss") for model in (0, 1)), Rules("loss"))
        > 0.1
    )


def test_with_twenty_positives_auroc_still_promotes_few_equal_candidates_and_most_good_ones():
    world = World(trials=300, rarity=5.7)
    champions = list(world.measured("old", world.scores(0, 3), "auroc"))

    equal, better = (
        share_promoted(champions, world.measured("new", world.scores(1, noise), "auroc"), Rules("auroc"))
        for noise in (3, 0)
    )

    assert 15 < world.labels.sum(1).mean() < 25 and equal <= 0.08 and better > 0.6


def test_the_best_of_ten_equal_candidates_wins_no_more_often_than_one():
    world, rng = World(trials=300), np.random.default_rng(2)
    ten = [
        world.measured(f"new {n}", world.truth + NOISE * rng.normal(size=world.truth.shape), "loss") for n in range(10)
    ]

    outcomes = [
        decide(old, new, Rules("loss"))
        for old, *new in zip(world.measured("old", world.scores(0), "loss"), *ten, strict=True)
    ]

    assert np.mean([not isinstance(outcome, RejectedError) for outcome in outcomes]) <= 0.07


def test_a_guard_over_100_small_slices_lets_good_candidates_pass():
    world = World(trials=60, slices=100)
    rules = Rules("loss", min_improvement=-1, guards={"accuracy": 0, "auroc": 0})
    old, new = (world.measured(str(model), world.scores(model), *METRICS) for model in (0, 1))

    assert share_promoted(old, new, rules) >= 0.9


def test_a_guard_stops_a_candidate_that_breaks_one_region_and_the_next_best_is_taken():
    world = World(trials=1, slices=10)
    broken = np.where(world.regions == 7, 0.5 - world.labels, world.truth)
    old, best, second = (
        next(world.measured(name, scores, *METRICS))
        for name, scores in (("old", world.scores(0, 3)), ("best", broken), ("second", world.scores(1, 2)))
    )
    rules = Rules("loss", guards={"accuracy": 0.01})

    assert decide(old, [second, best], Rules("loss")).checkpoint_uri == "best"
    assert "its accuracy where region=7 (200 rows) is worse by" in decide(old, [best], rules).message
    assert decide(old, [second, best], rules).checkpoint_uri == "second"
    with pytest.raises(ConfigurationError, match="different slice_by"):
        decide(replace(old, evidence=replace(old.evidence, slice_by=[])), [best], rules)


def test_a_gain_that_may_be_luck_is_rejected_with_the_rows_that_would_show_it():
    world = World(trials=20)
    pairs = zip(
        world.measured("old", world.scores(0), "loss"), world.measured("new", world.scores(1), "loss"), strict=True
    )
    old, new = next((old, new) for old, new in pairs if 0.002 < old.metrics["loss"] - new.metrics["loss"] < 0.01)

    rejection = decide(old, [new], Rules("loss"))

    (check,) = rejection.comparisons
    assert check.rows_needed == pytest.approx(ROWS * ((check.gain - check.interval[0]) / check.gain) ** 2, rel=0.05)
    assert f"About {check.rows_needed:,} rows would show such a gain, and there were 2,000" in rejection.message
    assert decide(old, [new], Rules("loss", confidence=None)).comparisons[0].interval is None
    assert decide(new, [old], Rules("loss", min_improvement=-0.1)).comparisons[0].passed
    assert "may be luck" in decide(new, [old], Rules("loss", min_improvement=-0.011)).message
    assert "a training task" in decide(old, [replace(new, evidence=None)], Rules("loss")).comparisons[0].note


@pytest.mark.parametrize(("of", "low", "high"), [(np.mean, 0.7, 1.4), (np.sum, 0.7, 1.4), (np.max, 0.7, 5)])
def test_the_standard_error_of_a_mean_a_total_and_a_maximum(of, low, high):
    values, chosen = np.random.default_rng(0).normal(5, size=(200, ROWS)), subsets.choose(ROWS)
    spec = SimpleNamespace(intervals=True, slice_by=[], resample_by=[])

    found = subsets.evidence(
        spec, chosen, {"m": of(values[0])}, ({"m": of(values[0, rows])} for rows in subsets.to_measure(chosen))
    )

    assert low < estimate("m", found.overall).standard_error / of(values, axis=1).std() < high


@pytest.mark.parametrize("freedom", [1, 2, 3, 15, 24, 63])
def test_the_quantiles_are_scipys(freedom):
    for risk in (0.4, 0.05, 1e-6):
        assert t_quantile(risk, freedom) == pytest.approx(stats.t.isf(risk, freedom), rel=1e-6)


def measured(chosen, metric, *, intervals=True):
    """`metric` gives the accuracy of some rows."""
    spec = SimpleNamespace(intervals=intervals, slice_by=[], resample_by=[])
    parts = ({"accuracy": metric(rows)} for rows in subsets.to_measure(chosen))
    whole = {"accuracy": metric(chosen[0].rows)}
    return Measured(uuid.uuid4().hex, whole, "today", "test", evidence=subsets.evidence(spec, chosen, whole, parts))


def of_means(chosen, values, **options):
    return [measured(chosen, lambda rows, own=own: own[rows].mean(), **options) for own in values]


def test_rows_that_show_no_difference_do_not_prove_that_there_is_none():
    rules, rng = Rules("accuracy", min_improvement=-0.005), np.random.default_rng(0)

    def promoted(rows, errors):
        chosen, new = subsets.choose(rows), rng.random((200, rows)) >= errors
        return share_promoted(of_means(chosen, np.ones((200, rows))), of_means(chosen, new), rules)

    assert promoted(100, 0.01) <= 0.07 and promoted(1000, 0.0055) <= 0.07 and promoted(1000, 0) == 1


def test_a_few_very_large_groups_do_not_promote_on_luck():
    rng, sizes = np.random.default_rng(0), np.arange(1, 201) ** -1.3
    users = rng.choice(200, ROWS, p=sizes / sizes.sum())
    chosen = subsets.choose(ROWS, pa.table({"user": users}), [], ["user"])
    old, new = rng.normal(size=(2, 500, ROWS)) + 2 * rng.normal(size=(2, 500, 200))[..., users]

    assert share_promoted(of_means(chosen, old), of_means(chosen, new), Rules("accuracy")) <= 0.07


def test_an_average_over_more_classes_than_a_block_holds_can_win():
    rng, chosen = np.random.default_rng(0), subsets.choose(5000)
    classes = rng.integers(200, size=5000)

    def macro(accuracy):
        right = rng.random(5000) < accuracy
        counts = partial(np.bincount, minlength=200)
        return measured(
            chosen, lambda rows: np.mean(counts(classes[rows], right[rows]) / counts(classes[rows]).clip(1))
        )

    def promoted(accuracy):
        old = [macro(0.6) for _ in range(500)]
        return share_promoted(old, [macro(accuracy) for _ in old], Rules("accuracy"))

    assert promoted(0.6) <= 0.07 and promoted(0.66) >= 0.95


def test_a_guard_never_passes_over_slices_that_it_cannot_judge():
    rules, regions = Rules("accuracy", guards={"accuracy": 0.02}), np.arange(400) // 300
    right = [np.arange(400) % 2 == 0, regions == 0]

    def sliced(keys):
        return subsets.choose(400, pa.table({"region": keys}), ["region"])

    old, new = of_means([replace(one, units=0, blocks=[]) for one in sliced(regions)], right, intervals=False)
    assert "its accuracy where region=1 (100 rows) is worse by 0.5" in decide(old, [new], rules).message
    for other_codes in (1 - regions, 2 * regions):
        with pytest.raises(ConfigurationError, match="has other rows for the candidate"):
            decide(*of_means(sliced(regions), right[:1]), of_means(sliced(other_codes), right[1:]), rules)
