"""What the store counts on, of every back end."""

import random
import time
import uuid
from types import SimpleNamespace

import pytest

from airflow_provider_rayxla.errors import SourceError, StoreAccessError
from airflow_provider_rayxla.store.backends.storage import Storage, in_parallel
from airflow_provider_rayxla.store.root import Store

ODD_NAME = "a b/%41+é?#&=.txt"


@pytest.fixture(params=["directory", "s3", "gcs"])
def place(request, tmp_path):
    get = request.getfixturevalue
    if request.param == "gcs":
        storage, root = Storage(make_gcs=get("gcs").client), f"gs://in-gcs/{uuid.uuid4().hex}"
    else:
        storage, root = (
            (Storage(get("s3").client), get("store")) if request.param == "s3" else (Storage(), tmp_path / "s")
        )
    return SimpleNamespace(storage=storage, root=str(root), uri=f"{root}/{ODD_NAME}")


@pytest.mark.parametrize("data", [b"", b"line\r\n--\r\n\0\xff\r\n"])
def test_what_was_written_comes_back_by_every_way(place, tmp_path, data):
    storage, uri = place.storage, place.uri
    storage.write(uri, b"replaced")

    storage.write(uri, data)

    entry = storage.stat(uri)
    storage.download(uri, tmp_path / "file", entry.etag)
    assert storage.read(uri) == (tmp_path / "file").read_bytes() == data
    assert (entry.uri, entry.size, entry.modified) == (uri, len(data), pytest.approx(time.time(), abs=300))
    assert [(one.uri, one.size, one.etag) for one in storage.list(f"{place.root}/")] == [(uri, len(data), entry.etag)]


def test_a_file_of_several_chunks_arrives_whole_and_its_end_can_be_read(place, tmp_path):
    data = random.Random(0).randbytes(33 << 20)
    (tmp_path / "file").write_bytes(data)

    place.storage.upload(tmp_path / "file", place.uri)

    assert place.storage.read(place.uri) == data
    assert place.storage.read_end(place.uri, 9, place.storage.stat(place.uri).etag) == data[-9:]


def test_what_is_missing_is_said_to_be_and_may_be_deleted(place, tmp_path):
    storage, uri = place.storage, place.uri
    storage.write(uri, b"short")
    assert storage.read_end(uri, 99) == b"short"
    assert [storage.read_range(uri, *span) for span in ((0, 2), (1, 4), (4, 5))] == [b"sh", b"hor", b"t"]

    storage.delete([uri, uri])

    assert (storage.stat(uri), list(storage.list(f"{place.root}/"))) == (None, [])
    for read in (storage.read, lambda uri: storage.download(uri, tmp_path / "file"), lambda u: storage.read_end(u, 1)):
        with pytest.raises(FileNotFoundError):
            read(uri)


def test_a_listing_has_all_below_its_prefix_and_a_folder_is_no_object(place):
    for name in ("a/1", "a/b/2", "ab/3", "b/4"):
        place.storage.write(f"{place.root}/{name}", b"")

    def names(prefix):
        return sorted(entry.uri[-1] for entry in place.storage.list(f"{place.root}/{prefix}"))

    assert (names("a/"), names("a"), names("c")) == (["1", "2"], ["1", "2", "3"], [])
    assert place.storage.stat(f"{place.root}/a") is None


def test_of_writers_that_race_to_create_one_wins_and_knows_it_again(place):
    won = in_parallel(lambda number: place.storage.create(place.uri, b"%d" % number), range(8))

    assert sum(won) == 1
    assert place.storage.create(place.uri, b"%d" % won.index(True))
    assert place.storage.read(place.uri) == b"%d" % won.index(True)
    Store(place.storage, place.root).prove_conditional_writes()


def test_another_version_than_the_listed_one_is_never_read(place, tmp_path):
    place.storage.write(place.uri, b"old")
    etag = place.storage.stat(place.uri).etag
    place.storage.write(place.uri, b"newer")

    with pytest.raises(SourceError, match="changed after it was listed"):
        place.storage.download(place.uri, tmp_path / "file", etag)
    with pytest.raises(SourceError, match="changed after it was listed"):
        place.storage.read_end(place.uri, 2, etag)


def test_gcs_and_its_retries_leave_the_random_numbers_of_the_users_model_alone(gcs):
    storage, state, faults = Storage(make_gcs=gcs.client), random.getstate(), [503]
    gcs.fault = lambda method, path: faults.pop() if faults and method == "POST" else None

    storage.write("gs://in-gcs/retried", b"weights")

    assert (storage.read("gs://in-gcs/retried"), faults, random.getstate()) == (b"weights", [], state)


def test_a_denial_by_gcs_names_the_right_and_the_key(gcs, monkeypatch):
    monkeypatch.setattr(gcs, "fault", lambda method, path: 403)

    with pytest.raises(StoreAccessError, match=r"write gs://in-gcs/key: HTTP 403.* need storage.objects.create"):
        Storage(make_gcs=gcs.client).write("gs://in-gcs/key", b"")
