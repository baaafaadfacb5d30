"""A local S3 server."""

from __future__ import annotations

import json
import os
import secrets
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import boto3
import botocore.loaders
import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from airflow_provider_rayxla.local.isolation import LOOPBACK, free_port, isolated_env
from airflow_provider_rayxla.local.process import Service

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_PROBE_BUCKET = "readiness-probe"
# Parsing S3's description takes most of the time of making a client.
_DESCRIPTIONS = botocore.loaders.Loader()


class S3Server(Service):
    """SeaweedFS when `weed` is on the path, else moto's server, which is slower and accepts any keys.

    `policies` are IAM policies by name. SeaweedFS has a user for each, whose access key is that name.
    """

    region = "us-east-1"

    def __init__(self, folder: str | Path, policies: Mapping[str, object] | None = None) -> None:
        super().__init__(folder)
        self._policies = policies or {}
        self._weed = shutil.which("weed")
        self._port = free_port()
        self._grpc_ports = {part: free_port() for part in ("master", "volume", "filer", "s3") if self._weed}
        self.kind = "seaweedfs" if self._weed else "moto"
        self.endpoint = f"http://{LOOPBACK}:{self._port}"
        self.access_key = secrets.token_hex(10).upper()
        self.secret_key = secrets.token_hex(20)

    @property
    def credentials_env(self) -> dict[str, str]:
        """Ambient credentials, as a machine's role would give them: keys and a region, but no endpoint."""
        return {
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_REGION": self.region,
            "AWS_DEFAULT_REGION": self.region,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    @property
    def env(self) -> dict[str, str]:
        """The variables that point boto3, pyarrow and s3fs at this server."""
        return {**self.credentials_env, "AWS_ENDPOINT_URL": self.endpoint}

    def client(self, *, attempts: int = 3) -> S3Client:
        """A boto3 client that ignores the user's profiles and proxies."""
        session = botocore.session.Session(
            session_vars={
                "profile": (None, None, None, None),
                "defaults_mode": (None, None, "legacy", None),
                "config_file": (None, None, os.devnull, None),
                "credentials_file": (None, None, os.devnull, None),
            }
        )
        session.register_component("data_loader", _DESCRIPTIONS)
        return boto3.Session(botocore_session=session).client(
            "s3",
            endpoint_url=self.endpoint,
            region_name=self.region,
            aws_access_key_id=self.access_key,
            aws_secret_access_key=self.secret_key,
            config=Config(proxies={}, retries={"total_max_attempts": attempts}),
        )

    def create_bucket(self, name: str) -> None:
        """Create a bucket, unless it exists."""
        _ensure_bucket(self.client(), name)

    def launch(self) -> None:
        moto = [sys.executable, "-m", "moto.server", "--host", LOOPBACK, "--port", str(self._port)]
        self._spawn(self.kind, self._weed_command(self._weed) if self._weed else moto, isolated_env(self.folder))

    def wait_until_ready(self) -> None:
        client = self.client(attempts=1)
        self._wait(lambda: _accepts_writes(client), f"{self.kind} to accept writes")

    def stop(self) -> None:
        super().stop()
        # SeaweedFS has no option for where these go.
        for part, port in self._grpc_ports.items():
            Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)

    def _weed_command(self, weed: str) -> list[str]:
        data = self.folder / "data"
        data.mkdir(exist_ok=True)
        identity = {
            "name": "rayxla",
            "credentials": [{"accessKey": self.access_key, "secretKey": self.secret_key}],
            "actions": ["Admin", "Read", "Write", "List", "Tagging"],
        }
        identities = self.folder / "identities.json"
        users = [
            {"name": name, "credentials": [{"accessKey": name, "secretKey": self.secret_key}], "policyNames": [name]}
            for name in self._policies
        ]
        identities.write_text(json.dumps({"identities": [identity, *users]}))
        policies = [{"name": name, "document": policy} for name, policy in self._policies.items()]
        iam = self.folder / "iam.json"
        iam.write_text(json.dumps({"policy": {"defaultEffect": "Deny"}, "policies": policies}))
        options = {
            "dir": data,
            "ip": LOOPBACK,
            "ip.bind": LOOPBACK,
            **{f"{part}.port": free_port() for part in ("master", "volume", "filer")},
            **{f"{part}.port.grpc": port for part, port in self._grpc_ports.items()},
            "master.telemetry": "false",
            "master.peers": "none",
            # Each bucket claims seven volumes at once. They are not preallocated, so a high limit costs nothing.
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 1000,
            "volume.minFreeSpace": "200MiB",
            "filer.localSocket": self._short_folder() / "filer.sock",
            "s3": "true",
            "s3.config": identities,
            **({"s3.iam.config": iam} if policies else {}),
            "s3.port": self._port,
            "s3.port.iceberg": 0,
            "s3.localSocket": self._short_folder() / "s3.sock",
        }
        return [weed, "-logtostderr=true", "server", *(f"-{name}={value}" for name, value in options.items())]


def _ensure_bucket(client: S3Client, name: str) -> None:
    if all(bucket["Name"] != name for bucket in client.list_buckets()["Buckets"]):
        client.create_bucket(Bucket=name)


def _accepts_writes(client: S3Client) -> bool:
    # SeaweedFS answers requests before it has a volume to write to.
    try:
        _ensure_bucket(client, _PROBE_BUCKET)
        client.put_object(Bucket=_PROBE_BUCKET, Key="probe", Body=b"probe")
        client.delete_object(Bucket=_PROBE_BUCKET, Key="probe")
        client.delete_bucket(Bucket=_PROBE_BUCKET)
    except (BotoCoreError, ClientError):
        return False
    return True
