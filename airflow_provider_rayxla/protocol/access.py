"""How a job reaches S3 and GCS. Airflow passes the settings of its connections in environment variables."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from airflow_provider_rayxla.protocol.codec import Json, from_json

# The first variable holds a JSON object that maps each `access_name` to an `Access`. The second maps the same names to
# the credentials that Airflow forwards.
OPTIONS_VARIABLE = "RAYXLA_ACCESS"
KEYS_VARIABLE = "RAYXLA_SECRET_KEYS"
# The folder for CA bundles, inside the copy of this package that is sent with a job.
CA_BUNDLES = "ca_bundles"


@dataclass(frozen=True)
class Access:
    """The settings for a client of one object store."""

    endpoint_url: str | None = None
    region: str | None = None
    # False switches off the check of the server's certificate. A string names a file in `CA_BUNDLES`.
    verify: bool | str | None = None
    # Keyword arguments for botocore's `Config`.
    config: Json = field(default_factory=dict)
    # Added to each S3 request that accepts them, for example `ServerSideEncryption`.
    extra_args: Json = field(default_factory=dict)
    anonymous: bool = False
    # The credentials that Airflow forwarded. With None, the node uses its own.
    keys: Json | None = field(default=None, repr=False)


@dataclass(frozen=True)
class JobAccess:
    """What a job is sent so that it can reach the object stores."""

    # Environment variables.
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    # CA bundles, by their path within the job's copy of this package.
    files: dict[str, Path] = field(default_factory=dict)


def access_name(scheme: str, *, of_sources: bool) -> str:
    return f"sources-{scheme}" if of_sources else scheme


def given_access(name: str) -> Access | None:
    """The settings that Airflow passed to this job under `name`, or None if it passed none."""
    options, keys = (json.loads(os.environ.get(one) or "{}").get(name) for one in (OPTIONS_VARIABLE, KEYS_VARIABLE))
    return None if options is None else from_json(Access, {**options, "keys": keys})
