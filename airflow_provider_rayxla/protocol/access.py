"""How a job reaches the object stores: what Airflow's connections tell it through its variables."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from airflow_provider_rayxla.protocol.codec import Json, from_json

# An `Access` by name, as JSON. The second variable has the forwarded `keys` by the same names.
OPTIONS_VARIABLE = "RAYXLA_ACCESS"
KEYS_VARIABLE = "RAYXLA_SECRET_KEYS"
# In the copy of this package that a job is sent.
CA_BUNDLES = "ca_bundles"


@dataclass(frozen=True)
class Access:
    """`verify` is False, or the name of a CA bundle. `config` is botocore's, and `extra_args` go with S3's requests."""

    endpoint_url: str | None = None
    region: str | None = None
    verify: bool | str | None = None
    config: Json = field(default_factory=dict)
    extra_args: Json = field(default_factory=dict)
    anonymous: bool = False
    keys: Json | None = field(default=None, repr=False)


@dataclass(frozen=True)
class JobAccess:
    """A job's variables, and the files that go into its copy of this package."""

    variables: dict[str, str] = field(default_factory=dict, repr=False)
    files: dict[str, Path] = field(default_factory=dict)


def access_name(scheme: str, *, of_sources: bool) -> str:
    return f"sources-{scheme}" if of_sources else scheme


def given_access(name: str) -> Access | None:
    options, keys = (json.loads(os.environ.get(one) or "{}").get(name) for one in (OPTIONS_VARIABLE, KEYS_VARIABLE))
    return None if options is None else from_json(Access, {**options, "keys": keys})
