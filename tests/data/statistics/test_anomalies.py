"""The rules for one column, on seeded files."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from airflow_provider_rayxla.data.statistics.anomalies import judge
from airflow_provider_rayxla.data.statistics.profiling import profile_of


def profile(name, values):
    return profile_of(pa.table({name: values}))


def times(chance, day):
    return pd.Timestamp("2026-01-01") + pd.to_timedelta(day * 86400 + chance.integers(0, 86400, 500), "s")


def price(chance, day):
    return chance.normal(100 + day, 3, 500)


def label(chance, day):
    return chance.random(20_000) < 0.01


# A column's name, its values on a day, how they are damaged, and the number of earlier files.
CASES = {
    "a rising price times 10": ("price", price, lambda v: v * 10, 28),
    "a rising price at zero": ("price", price, lambda v: v * 0, 28),
    "amounts without repeats": ("cents", lambda c, _: c.permutation(10**5)[:100], lambda v: v * 100, 1),
    "a rare label never set": ("fraud", label, np.zeros_like, 28),
    "a rare label often set": ("fraud", label, lambda v: v | (np.arange(len(v)) % 16 == 0), 28),
    "dates as other text": ("at", lambda c, d: list(times(c, d).astype(str)), lambda v: ["N/A"] * len(v), 3),
    "some times in 1970": ("at", times, lambda v: v.where(np.arange(500) > 50, pd.Timestamp(0)), 28),
    "seconds as milliseconds": ("at", lambda c, d: times(c, d).as_unit("s").asi8, lambda v: v * 1000, 28),
    "a fee that is no month": ("monthly_fee", lambda c, _: c.choice([5, 10, 20], 500), np.zeros_like, 28),
    "tokens at zero": ("ids", lambda c, _: c.integers(0, 999, (50, 64)).tolist(), lambda v: [[0] * 64] * 50, 5),
    "few values in few rows": ("rating", lambda c, _: c.integers(1, 6, 100), lambda v: v * 100, 28),
    "half of the ids twice": ("id", lambda _, d: np.arange(500) + 500 * d, lambda v: np.tile(v[:250], 2), 28),
    "half of a small file": ("x", lambda c, d: c.random(100 + d), lambda v: v[:50], 2),
}


@pytest.mark.parametrize(("name", "make", "damage", "days"), CASES.values(), ids=CASES)
def test_a_damaged_column_is_flagged_and_the_sound_one_is_not(name, make, damage, days):
    chance = np.random.default_rng(0)
    earlier, values = [profile(name, make(chance, day)) for day in range(days)], make(chance, days)

    assert judge(profile(name, values), earlier) == []
    assert len(judge(profile(name, damage(values)), earlier)) == 1


def test_one_empty_file_does_not_make_every_size_usual():
    def rows(count):
        return profile("x", np.random.default_rng(count).random(count))

    earlier = [*map(rows, range(400, 407)), rows(0), rows(407)]

    assert [bool(judge(rows(count), earlier)) for count in (0, 8, 410, 4000)] == [True, True, False, True]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        *((name, np.arange(7700, 7760)) for name in ("account_number", "patient_no", "customer", "userid", "orderNo")),
        ("payer", np.arange(60) + 4_111_111_770),
        *((name, np.array([f"user770{n}" for n in range(60)])) for name in ("username", "user.login")),
    ],
)
def test_an_id_that_repeats_is_not_quoted(name, values):
    chance = np.random.default_rng(0)
    earlier = [profile(name, chance.choice(values, 500)) for _ in range(5)]

    (finding,) = judge(profile(name, np.r_[[values[30]] * 250, chance.choice(values, 250)]), earlier)

    assert finding.what.startswith("is one value in 5")
