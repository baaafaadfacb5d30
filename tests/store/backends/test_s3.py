import random

from airflow_provider_rayxla.store.backends.storage import Storage
from tests.support.proxy import CUT, LOSE_REPLY, Proxy


def test_retries_leave_the_random_numbers_of_the_users_model_alone(s3, store, tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(b"weights")
    faults = iter([503, None, CUT, None, LOSE_REPLY, None])
    with Proxy(s3.endpoint) as proxy:
        proxy.fault = lambda method, path: next(faults)
        for name, value in {**s3.env, "AWS_ENDPOINT_URL": proxy.url}.items():
            monkeypatch.setenv(name, value)
        storage, state = Storage(), random.getstate()

        storage.upload(tmp_path / "file", f"{store}/file")
        storage.write(f"{store}/metadata", b"{}")
        assert storage.read(f"{store}/file") == b"weights"

    assert len(proxy.requests) == 6
    assert random.getstate() == state
