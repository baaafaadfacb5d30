"""The whole pipeline on a bucket that is locked down as a company's is, and on GCS."""

import json
import re
import ssl
import uuid
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import trustme

from airflow_provider_rayxla.errors import StoreAccessError
from airflow_provider_rayxla.local import stack
from airflow_provider_rayxla.local.s3 import S3Server
from airflow_provider_rayxla.protocol.access import Access
from airflow_provider_rayxla.pruning import removal
from airflow_provider_rayxla.store.backends import s3 as s3_backend
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.root import Store
from tests.support import data
from tests.support.proxy import Proxy
from tests.support.tasks import Task

MANUAL = (Path(__file__).parents[1] / "docs" / "reference" / "permissions.md").read_text()
POLICIES = dict(zip(("airflow", "cluster", "pruning"), re.findall(r"```json\n(.*?)```", MANUAL, re.S), strict=True))
ROWS = data.points(64)


def for_seaweedfs(text):
    """It checks a listing against `bucket/prefix`, where AWS checks it against the bucket."""
    policy = json.loads(text)
    for rule in policy["Statement"]:
        if rule["Action"] == "s3:ListBucket":
            buckets = [rule["Resource"]] if isinstance(rule["Resource"], str) else rule["Resource"]
            rule["Resource"] = [*buckets, *(f"{bucket}/*" for bucket in buckets)]
    return policy


def retrain(airflow, source, of_sources, of_jobs, **connections):
    """Preprocess, train and promote. Gives the training's result, and a function that starts a prediction."""
    run = partial(Task, airflow, **connections)
    reading = {"source": source, **of_sources, **of_jobs}
    dataset = run(
        "RayPreprocessOperator", **reading, transform="features:encode", splits={"train": 0.7, "val": 0.3}
    ).result()
    training = {
        "model": "models:Predicting",
        "global_batch_size": 8,
        "trainer_kwargs": {"max_epochs": 3},
        "keep_checkpoints": 1,
    }
    trained = run("RayXLATrainOperator", dataset=dataset, device="cpu", deferrable=True, **training, **of_jobs).result()
    assert (
        run("PromoteCheckpointOperator", candidate=trained, model_name="m", metric="val_loss").result()["version"] == 1
    )
    return trained, partial(
        run, "RayXLAPredictOperator", checkpoint="m@production", device="cpu", keep_columns="id", **reading
    )


def predicted_ids(storage, result):
    return pq.read_table(pa.py_buffer(storage.read(f"{result['predictions_uri']}/predictions.parquet")))[
        "id"
    ].to_pylist()


@pytest.fixture(scope="module")
def locked(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("locked"), {name: for_seaweedfs(text) for name, text in POLICIES.items()})
    if server.kind != "seaweedfs":
        pytest.skip("only SeaweedFS enforces the policies")
    with server:
        stack.create_buckets(server)
        yield server


def as_user(server, name):
    keys = {"aws_access_key_id": name, "aws_secret_access_key": server.secret_key}
    return Storage(lambda: s3_backend.client_for(Access(server.endpoint, server.region, keys=keys)))


@pytest.mark.long
def test_the_manuals_policies_suffice_behind_a_private_ca_and_with_required_headers(airflow, locked, tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    source, storage = data.put(locked, "s3://raw/flights/a.csv", ROWS), Storage(locked.client)
    keys = {"runtime_env": {"env_vars": {"AWS_ACCESS_KEY_ID": "cluster", "AWS_SECRET_ACCESS_KEY": locked.secret_key}}}
    with Proxy(locked.endpoint, tls=tls) as proxy:
        proxy.demands = lambda method, headers: None if headers["x-amz-request-payer"] else 403
        extra = {"endpoint_url": proxy.url, "region_name": locked.region, "verify": str(tmp_path / "ca.pem")}
        extra["service_config"] = {"s3": {"requester_pays": True}}
        airflow.add_connection("locked", conn_type="aws", login="airflow", password=locked.secret_key, extra=extra)

        trained, predict = retrain(airflow, source, {}, keys, aws_conn_id="locked", store=stack.STORE)

        assert predicted_ids(storage, predict().result()) == ROWS["id"].tolist()
        assert proxy.faults(403) == []
    assert len(list(storage.list(f"{trained['run_uri']}/checkpoints/"))) == 4, "the job could delete its first one"
    assert removal.prune(Store(as_user(locked, "pruning"), stack.STORE), -60)
    assert storage.stat(trained["checkpoint_uri"])


@pytest.mark.parametrize(
    ("user", "act", "key", "action"),
    [
        ("cluster", lambda storage, uri: storage.write(uri, b""), "mlops/store/models/m/production/1", "s3:PutObject"),
        ("cluster", lambda storage, uri: storage.upload(Path(__file__), uri), "raw/flights/new.csv", "s3:PutObject"),
        ("cluster", lambda storage, uri: list(storage.list(uri)), "raw/flights/", "s3:ListBucket"),
        ("airflow", lambda storage, uri: storage.delete([uri]), "mlops/store/code/a.zip", "s3:DeleteObject"),
        ("airflow", lambda storage, uri: storage.read(uri), "mlops/theirs", "s3:GetObject"),
    ],
)
def test_they_allow_no_more_and_a_denial_names_the_action_and_the_key(locked, user, act, key, action):
    assert as_user(locked, user).create(f"{stack.STORE}/allowed", b"")
    assert list(as_user(locked, user).list(f"{stack.STORE}/allowed"))

    with pytest.raises(StoreAccessError, match=f"s3://{key}: .*{action} is denied"):
        act(as_user(locked, user), f"s3://{key}")


def test_a_store_in_gcs_with_sources_in_s3(airflow, gcs, raw):
    airflow.add_connection("google", conn_type="google_cloud_platform", extra=gcs.extra)
    storage, store = Storage(make_gcs=gcs.client), f"gs://in-gcs/{uuid.uuid4().hex}"
    connections = {"store": store, "gcp_conn_id": "google", "aws_conn_id": None}

    trained, predict = retrain(airflow, raw("a.csv", ROWS), {"source_conn_id": "aws_default"}, {}, **connections)

    ROWS[:9].to_parquet(buffer := pa.BufferOutputStream())
    storage.write(upcoming := f"{store}-upcoming/a.parquet", buffer.getvalue().to_pybytes())
    assert (
        predicted_ids(storage, predict(source=upcoming.replace("a.parq", "*.parq")).result()) == ROWS["id"][:9].tolist()
    )
    assert Task(airflow, "PruneStoreOperator", older_than=0.001, **connections).result()["deleted_objects"]
    assert storage.stat(trained["checkpoint_uri"])
