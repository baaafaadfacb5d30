import os

import pytest

from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.models.artifacts import Mirror
from tests.support.data import write_files


@pytest.fixture
def mirror(s3, store, tmp_path):
    storage = Storage(s3.client)

    def of(name, files=()):
        (tmp_path / name).mkdir(exist_ok=True)
        write_files(tmp_path / name, dict(files))
        return Mirror(storage, tmp_path / name, f"{store}/", {"node-1"})

    of.stored = lambda: {
        e.uri.removeprefix(f"{store}/"): storage.read(e.uri).decode() for e in storage.list(f"{store}/")
    }
    return of


def test_only_what_is_written_or_changed_is_stored_and_what_is_removed_goes(mirror, tmp_path):
    one = mirror("one", {"code.py": "", "log.txt": "a"})
    (tmp_path / "data.bin").write_text("large")
    write_files(one.folder, {"log.txt": "ab", "sub/é x.png": "picture", "old.ckpt": "1", "__pycache__/code.pyc": ""})
    (one.folder / "data").symlink_to(tmp_path / "data.bin")
    (one.folder / "last.ckpt").symlink_to("old.ckpt")
    one.sync()
    assert mirror.stored() == {"log.txt": "ab", "sub/é x.png": "picture", "old.ckpt": "1", "last.ckpt": "1"}
    assert not one.has_news()

    (one.folder / "old.ckpt").unlink()
    one.sync()

    assert set(mirror.stored()) == {"log.txt", "sub/é x.png"}


def test_a_later_attempt_continues_the_files_and_loses_none_that_it_wrote_anew(mirror):
    one = mirror("one")
    write_files(one.folder, {"log.txt": "1", "start.txt": "first", "same.txt": "s", "node-1/own.txt": "theirs"})
    one.sync()
    two = mirror("two")
    write_files(two.folder, {"start.txt": "second", "same.txt": "s"})

    two.restore(".before")
    with (two.folder / "log.txt").open("a") as file:
        file.write("2")
    two.sync()

    kept = {"start.txt": "second", "start.txt.before": "first", "same.txt": "s", "node-1/own.txt": "theirs"}
    assert mirror.stored() == {"log.txt": "12", **kept}
    assert not (two.folder / "node-1").exists()


def test_a_shared_disk_keeps_the_lines_that_never_reached_the_store(mirror):
    one = mirror("shared")
    write_files(one.folder, {"log.txt": "1"})
    one.sync()
    write_files(one.folder, {"log.txt": "12"})
    os.utime(one.folder / "log.txt", (2**32, 2**32))

    two = mirror("shared")
    two.restore(".before")
    two.sync()

    assert mirror.stored() == {"log.txt": "12"}
