"""Seeded histories of a cache: files come, go, change and move, and parts are refreshed, damaged and merged."""

import random
from dataclasses import replace
from itertools import count

import pytest

from airflow_provider_rayxla.store.datasets.parts import Build, Part, PartFile, plan
from airflow_provider_rayxla.store.datasets.sources import SourceFile


class Cache:
    """Carries plans out. A file's rows are stood for by the time at which it was read, kept in `rows_read`."""

    def __init__(self):
        self.parts, self.damaged, self.refreshed, self.clock = [], [], {}, count(1)

    def dataset(self, files, *, refresh=False):
        """The dataset's parts, those of them that were built, and the ids of the files that were read for it."""
        now = next(self.clock)
        planned = plan(files, [], []) if refresh else plan(files, self.parts, self.damaged)
        parts = [self._build(item, now, now * refresh) if isinstance(item, Build) else item for item in planned]
        built = [part for part, item in zip(parts, planned, strict=True) if part is not item]
        self.parts += built
        self.refreshed |= {file.id: now for file in files if refresh}
        return parts, built, {held.id for part in built for held in part.files if held.rows_read == now}

    def _build(self, build, now, refreshed_at):
        def read_at(file):
            if file.id not in build.copies:
                return now
            origin = build.origins[build.copies[file.id]]
            assert any(origin is part for part in self.parts), "rows are copied from a damaged part"
            return next(held.rows_read for held in origin.files if held.id == file.id)

        files = [PartFile(f.id, f.name, {}, read_at(f), build.stamps.get(f.id, refreshed_at)) for f in build.files]
        return Part(files, {})

    def is_current(self, held):
        return held.rows_read >= self.refreshed.get(held.id, 0)


def next_day(chance, files, names):
    def new():
        name = f"s3://raw/{next(names)}"
        return SourceFile(name, name, chance.choice([0, 10, 10, 300_000, 5_000_000]), "first")

    files = [file for file in files if chance.random() > 0.05]
    files = [replace(file, version=str(chance.random())) if chance.random() < 0.05 else file for file in files]
    for _ in range(chance.randint(1, 6)):
        files.insert(chance.choice([len(files), chance.randint(0, len(files))]), new())
    if chance.random() < 0.1:
        chance.shuffle(files)
    return files


@pytest.mark.parametrize("seed", range(20))
def test_each_file_is_in_one_part_with_current_rows_and_is_read_only_if_no_part_has_them(seed, monkeypatch):
    # Low enough that these short histories merge their small parts.
    monkeypatch.setattr("airflow_provider_rayxla.store.datasets.parts._MOST_SMALL_PARTS", 4)
    chance, cache, files, names = random.Random(seed), Cache(), [], count()
    for _ in range(15):
        files = next_day(chance, files, names)
        if chance.random() < 0.3:
            cache.dataset([file for file in files if chance.random() < 0.5], refresh=True)
        if cache.parts and chance.random() < 0.4:
            cache.damaged.append(cache.parts.pop(chance.choice([-1, chance.randrange(len(cache.parts))])))
        # A store lists parts by their checksums, not by their age.
        chance.shuffle(cache.parts)
        ids = [file.id for file in files]
        have = {held.id for part in cache.parts for held in part.files if cache.is_current(held)}

        parts, _, read = cache.dataset(files)

        assert [held.id for part in parts for held in part.files] == ids
        assert all(cache.is_current(held) for part in parts for held in part.files), "a refresh was undone"
        assert read == set(ids) - have


@pytest.mark.parametrize("seed", range(20))
def test_one_changed_file_rebuilds_its_own_part_and_no_other(seed):
    chance, cache, files, names = random.Random(seed), Cache(), [], count()
    for _ in range(8):
        files = next_day(chance, files, names)
        parts, _, _ = cache.dataset(files)
    assert cache.dataset(files) == (parts, [], set())
    at = chance.randrange(len(files))
    old, files[at] = files[at], replace(files[at], version="edited")
    (own,) = [part for part in parts if old.id in [held.id for held in part.files]]

    after, _, read = cache.dataset(files)

    assert read == {files[at].id}
    assert [part for part in parts if part not in after] == [own]
