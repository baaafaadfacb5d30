"""Choosing the files that each new one is compared with, and collecting what is found."""

import re
from bisect import bisect_right, insort
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial

from airflow_provider_rayxla.data.statistics import distributions
from airflow_provider_rayxla.data.statistics.anomalies import Finding, fingerprint, judge
from airflow_provider_rayxla.protocol import profiles
from airflow_provider_rayxla.protocol.profiles import Profile
from airflow_provider_rayxla.store.backends.storage import in_parallel
from airflow_provider_rayxla.store.datasets.profiles import Index, Profiled, Reader

# Four weeks of daily files. A fixed number keeps the cost of a check the same in every year.
WINDOW = 28
_MOST_CHARTS = 24
_FEWEST_ROWS_OF_A_COPY = 10
_FEWEST_OF_A_SERIES = 3
# Fewer files of a table, or fewer predictions, do not yet show how far their sizes vary.
_FEWEST_TO_KNOW_SIZES = 7
# A table must keep this share of its rows.
_LEAST_KEPT = 2 / 3


@dataclass(frozen=True)
class Anomaly:
    source: str
    # None if it concerns the file as a whole.
    column: str | None
    reason: str
    # Identifies this version of the file, for accepting it.
    id: str


@dataclass(frozen=True)
class Chart:
    id: str
    column: str
    bars: list[distributions.Bar]


@dataclass
class Findings:
    anomalies: list[Anomaly] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    # The keys of the files that were compared with others.
    checked: set[str] = field(default_factory=set)


def _position(file: Profiled) -> list[tuple[str, int]]:
    """Files are in the order of their names, in which day9 comes before day10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d{0,18})", file.name)]


def _series(file: Profiled) -> str:
    """The same for files whose names differ only in their digits, such as the days of one country."""
    return re.sub(r"\d+", "0", file.name)


class _SoundFiles:
    """The files that new ones may be compared with."""

    def __init__(self, files: Iterable[Profiled]) -> None:
        self._all: list[Profiled] = []
        self._by_series: dict[str, list[Profiled]] = {}
        for file in sorted(files, key=_position):
            self._all.append(file)
            self._by_series.setdefault(_series(file), []).append(file)

    def add(self, file: Profiled) -> None:
        for files in (self._all, self._by_series.setdefault(_series(file), [])):
            insort(files, file, key=_position)

    def next_to(self, file: Profiled) -> list[Profiled]:
        series = self._by_series.get(_series(file), [])
        files = series if len(series) >= _FEWEST_OF_A_SERIES else self._all
        at = bisect_right(files, _position(file), key=_position)
        window = files[max(0, at - WINDOW) : max(at, WINDOW)]
        # A file that is written again repeats its earlier version, which is needed only if there is little else.
        others = [one for one in window if one.name != file.name]
        return others if len(others) > 1 else window


class Check:
    """`counts(name)` says whether a column is looked at.

    Files with an `accepted` key raise nothing. Those that are only `flagged` are not used to judge others.
    """

    def __init__(
        self, reader: Reader, counts: Callable[[str], bool], accepted: Collection[str], flagged: Collection[str]
    ) -> None:
        self.reader, self.counts, self.accepted, self.found = reader, counts, accepted, Findings()
        self._unsound = set(flagged) - set(accepted)
        self._cached = lru_cache(maxsize=4 * WINDOW)(self._profile)
        self._files: dict[tuple[str, ...], Profiled] = {}

    def _profile(self, key: tuple[str, ...]) -> Profile:
        profile = self.reader.of([self._files[key]])
        return replace(profile, columns={name: own for name, own in profile.columns.items() if self.counts(name)})

    def _profiles(self, files: Sequence[Profiled]) -> list[Profile]:
        keys = [tuple(part for place in file.places for part in place) for file in files]
        unread = {file.places[0][0] for key, file in zip(keys, files, strict=True) if key not in self._files}
        if len(unread) > 1:
            in_parallel(self.reader.document, unread)
        self._files |= dict(zip(keys, files, strict=True))
        return list(map(self._cached, keys))

    def _compare(
        self,
        file: Profiled,
        earlier: Sequence[Profiled],
        what: str,
        *,
        by_size: bool,
        may_repeat: Callable[[Profiled], bool],
        twin: Profiled | None = None,
        columns: Callable[[str], bool] = bool,
    ) -> bool:
        """Record what sets the file apart from the `earlier` ones, which `what` names. Returns whether it passes."""
        if file.key in self.accepted or not earlier:
            return True
        whole = [one for one in earlier if not one.is_partial]
        earlier = whole or earlier
        # A column that comes from a folder's name, as in store=south/, has a new value in each new folder.
        folders = set(re.findall(r"/([^/=]+)=[^/]*(?=/)", file.name))
        new, *usual = (
            replace(one, columns={n: own for n, own in one.columns.items() if columns(n) and n not in folders})
            for one in self._profiles([file, *earlier])
        )
        self.found.checked.add(file.key)
        findings = judge(new, usual, by_size=by_size and bool(whole) and not file.is_partial)
        against = f" in {len(earlier)} {what}{'s' if len(earlier) > 1 else ''}"
        reasons = [
            (one, f"{file.name}{f': {one.column!r}' if one.column else ''} {one.what}{against}.") for one in findings
        ]
        prints = [mark for mark in map(fingerprint, usual) if mark]
        # Where files often repeat, as snapshots of a table do, that is no anomaly.
        if len(set(prints)) >= len(prints) - (len(prints) > 7) and new.rows >= _FEWEST_ROWS_OF_A_COPY:
            mark = fingerprint(new)
            twins = (one for one, own in zip(earlier, usual, strict=True) if mark and fingerprint(own) == mark)
            if twin := twin or next((one for one in twins if not may_repeat(one)), None):
                reasons = [(Finding(None, ""), f"{file.name} has the same {new.rows:,} rows as {twin.name}.")]
        raised = {anomaly.column for anomaly in self.found.anomalies if anomaly.id == file.key}
        for finding, reason in (pair for pair in reasons if pair[0].column not in raised):
            self.found.anomalies.append(Anomaly(file.name, finding.column, reason, file.key))
            if finding.column and len(self.found.charts) < _MOST_CHARTS:
                before = [one.columns[finding.column] for one in usual if finding.column in one.columns]
                pair = profiles.merge_columns(before) if before else None, new.columns.get(finding.column)
                self.found.charts.append(Chart(file.key, finding.column, distributions.bars(finding.column, *pair)))
        return not reasons

    def new_files(self, data: Index, reference: Index) -> int:
        """Compare each file that the reference lacks with the sound files next to it, and return how many are new.

        A new file that passes is one of those for the next, so slow drift raises nothing however old the reference is.
        """
        own, known = {file.key: file for file in data.files}, {file.key for file in reference.files}
        earlier = [one for file in reference.files if (one := own.get(file.key, file)).places]
        sound = _SoundFiles([file for file in earlier if file.key not in self._unsound] or earlier)
        new = sorted((file for file in data.files if file.key not in known), key=_position)
        contents = {file.content: file for file in data.files if file.key in known}
        # Compaction and updates write the rows of a table's files into others, of any size.
        removed = [place for file in earlier if data.is_table and file.key not in own for place in file.places]
        rewritten = [Profiled("", "the files that it replaces", "", removed)] if removed else []
        if removed and data.rows < _LEAST_KEPT * reference.rows and new and new[0].key not in self.accepted:
            reason = f"With {new[0].name} the table has {data.rows:,} rows, and it had {reference.rows:,}."
            self.found.anomalies.append(Anomaly(new[0].name, None, reason, new[0].key))

        def is_replaced_by(file: Profiled, other: Profiled) -> bool:
            """A file may be moved or written again, but one with a new date must have new rows."""
            is_next = other.name != file.name and _series(other) == _series(file)
            return other.key not in own and (data.is_table or not is_next)

        for file in new:
            window = sound.next_to(file)
            if self._compare(
                file,
                [*window, *rewritten],
                "other file",
                by_size=not data.is_table or (not removed and len(window) >= _FEWEST_TO_KNOW_SIZES),
                may_repeat=partial(is_replaced_by, file),
                twin=contents.get(file.content),
            ):
                sound.add(file)
                contents.setdefault(file.content, file)
        return len(new)

    def prediction(self, data: Index, training: Index | None, earlier: Sequence[Index]) -> None:
        """Compare its inputs with the training data, and its inputs and outputs with earlier predictions'."""

        def is_input(name: str) -> bool:
            return is_among(name, data.columns)

        def sound(files: Sequence[Profiled | None], own: Sequence[Profiled]) -> list[Profiled]:
            left_out = {file.key for file in own} | self._unsound
            return list(
                {file.key: file for file in files if file and file.places and file.key not in left_out}.values()
            )[-WINDOW:]

        trained = sorted((file for file in training.files if file.places), key=_position) if training else []
        # The model has learnt from all of its files, so the sample is spread over them.
        spread = (
            [trained[at] for at in sorted({round(n * (len(trained) - 1) / (WINDOW - 1)) for n in range(WINDOW)})]
            if trained
            else []
        )
        known, inputs = {file.key for file in trained}, sound([f for one in earlier for f in one.files], data.files)
        for file in (file for file in data.files if file.places and file.key not in known):
            self._compare(file, spread, "training file", by_size=False, may_repeat=bool, columns=is_input)
            by_size = len(inputs) >= _FEWEST_TO_KNOW_SIZES and not data.is_table
            self._compare(file, inputs, "earlier input", by_size=by_size, may_repeat=lambda _: False, columns=is_input)
        if data.output:
            outputs = sound([one.output for one in earlier], [data.output])
            self._compare(data.output, outputs, "earlier prediction", by_size=False, may_repeat=bool)


def is_among(name: str, columns: Collection[str]) -> bool:
    """Whether a profile's column is one of these, or a field or an item of one."""
    return name in columns or any(name[: mark.start()] in columns for mark in re.finditer(r"[.\[]", name))
