"""Ways in which an upstream system spoils a day's file, for the tests and the benchmark of the data check."""

from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Roles:
    """The columns of a data set that can be damaged: measured numbers, and codes with a few values."""

    numbers: list
    codes: list


def _some(frame, chance, share):
    return chance.random(len(frame)) < share


# Each takes the day's rows, a number's column, a code's column, a generator, and the rows of the day before.
KINDS = {
    "unit times 100": lambda f, n, c, chance, before: f.assign(**{n: f[n] * 100}),
    "unit divided by 60": lambda f, n, c, chance, before: f.assign(**{n: f[n] / 60}),
    "column empty": lambda f, n, c, chance, before: f.assign(**{n: np.nan}),
    "column half empty": lambda f, n, c, chance, before: f.assign(**{c: f[c].mask(_some(f, chance, 0.5))}),
    "half an export": lambda f, n, c, chance, before: f[: len(f) // 2],
    "yesterday's file again": lambda f, n, c, chance, before: before.sample(frac=1, random_state=0),
    "rows doubled": lambda f, n, c, chance, before: pd.concat([f, f]),
    "numbers as text": lambda f, n, c, chance, before: f.assign(**{n: f[n].map("{} units".format)}),
    "column gone": lambda f, n, c, chance, before: f.drop(columns=n),
    "-999 for a tenth": lambda f, n, c, chance, before: f.assign(**{n: f[n].mask(_some(f, chance, 0.1), -999)}),
    "stuck at zero": lambda f, n, c, chance, before: f.assign(**{n: 0}),
    "codes renamed": lambda f, n, c, chance, before: f.assign(**{c: f[c].map(lambda code: f"x{code}"[::-1])}),
}


def damaged(kind, frame, before, roles, chance):
    """The spoiled rows, and the column that an anomaly should name. That is None for the file as a whole."""
    number, code = (str(chance.choice(names)) for names in (roles.numbers, roles.codes))
    whole = kind in ("half an export", "yesterday's file again", "rows doubled")
    column = None if whole else code if kind in ("column half empty", "codes renamed") else number
    return KINDS[kind](frame, number, code, chance, before), column
