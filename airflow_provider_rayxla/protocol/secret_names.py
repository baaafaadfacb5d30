"""What the name of a variable or an argument says about its value.

Airflow takes every name that contains `token` or `secret` for a secret. That is right for a log, where hiding too much
costs nothing. A cache that ignores `MAX_TOKENS` returns stale rows, so the rules here read whole words.
"""

import re

# A bare `TOKEN` may be a tokenizer's. It is a credential after one of these words.
_TOKEN_KINDS = (
    "access|api|app|auth|bearer|bot|job|oauth|private|refresh|sas|secret|security|service|session|tracking"
    "|databricks|gh|github|gitlab|hf|hub|huggingface|hugging_face|npm|pypi|ray|slack|vault"
)
_SECRET = re.compile(
    rf"""(.*_)?(
        (pg)?password|passwd|passphrase|secret|apikey|authorization|auth_header|access_key_id|keyfile_dict
        |(access|account|api|license|private|secret|service)_key
        |({_TOKEN_KINDS})_token
    )|.+_pwd""",
    re.VERBOSE,
)
_SETTING = re.compile(
    r"""(.*_)?(tokens|tokeniz[a-z]+|tokenis[a-z]+)(_.*)?
    |(.*_)?(bos|cls|end|eod|eos|eot|mask|pad|padding|sep|special|start|stop|unk|unknown)_token(_.*)?
    |(drop|enable|has|hide|is|keep|max|min|n|num|use|with)_.*
    |.*_(col|column|count|dim|dropout|len|length|level|limit|mode|model|name|pattern|rate|size|type|version)""",
    re.VERBOSE,
)
# These say how a machine reaches the network and the clouds. By their nature, a service has others than a cluster.
_OF_THE_MACHINE = re.compile(
    r"""(all|http|https|no)_proxy|ssl_cert_(dir|file)|(curl|requests)_ca_bundle|hf_(home|.*_cache|.*_offline)
    |google_(application_credentials|cloud_project)|no_gce_check|storage_emulator_host
    |aws_(endpoint_url(_.*)?|(default_)?(region|profile)|ca_bundle|(config|shared_credentials|web_identity_token)_file
        |role_(arn|session_name)|ec2_metadata_.*|container_.*|max_attempts|retry_mode|.*_checksum_.*|sts_.*)""",
    re.VERBOSE,
)


def in_words(name: str) -> str:
    """`apiKey`, `API-KEY` and `api.key` all as `api_key`."""
    return "_".join(re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def names_a_secret(name: str) -> bool:
    """Whether the name leaves no doubt, as `HF_TOKEN` and `DB_PASSWORD` do."""
    words = in_words(name)
    return bool(_SECRET.fullmatch(words)) and not re.match(r"(drop|enable|has|hide|is|keep|mask|use|with)_", words)


def names_a_setting(name: str) -> bool:
    """Whether a name that looks secret is plainly that of a setting, as `MAX_TOKENS` and `PAD_TOKEN` are."""
    words = in_words(name)
    looks_secret = re.search(r"token|secret|passw|proxy|_key", words)
    return bool(looks_secret and _SETTING.fullmatch(words)) and not names_a_secret(name)


def describes_the_machine(name: str) -> bool:
    """Such a variable counts in the cache's key, but a model does not need the value that it had in training."""
    return bool(_OF_THE_MACHINE.fullmatch(in_words(name)))
