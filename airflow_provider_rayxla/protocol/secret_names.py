"""Whether the name of a variable or an argument shows that its value is a secret.

Airflow treats every name that contains `token` or `secret` as a secret. That is right for a log, where hiding too much
costs nothing. But secrets are left out of cache keys, and a cache that ignores `MAX_TOKENS` returns stale rows. So the
rules here match whole words.
"""

import re

# `TOKEN` alone may refer to a tokenizer. It counts as a credential only after one of these words.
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
# These variables say how a machine reaches the network and the clouds. They naturally differ between the cluster that
# trained a model and a service that runs it.
_OF_THE_MACHINE = re.compile(
    r"""(all|http|https|no)_proxy|ssl_cert_(dir|file)|(curl|requests)_ca_bundle|hf_(home|.*_cache|.*_offline)
    |google_(application_credentials|cloud_project)|no_gce_check|storage_emulator_host
    |aws_(endpoint_url(_.*)?|(default_)?(region|profile)|ca_bundle|(config|shared_credentials|web_identity_token)_file
        |role_(arn|session_name)|ec2_metadata_.*|container_.*|max_attempts|retry_mode|.*_checksum_.*|sts_.*)""",
    re.VERBOSE,
)


def in_words(name: str) -> str:
    """Normalize a name, so that `apiKey`, `API-KEY` and `api.key` all become `api_key`."""
    return "_".join(re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def names_a_secret(name: str) -> bool:
    """Whether the name is certainly that of a secret, as `HF_TOKEN` and `DB_PASSWORD` are."""
    words = in_words(name)
    return bool(_SECRET.fullmatch(words)) and not re.match(r"(drop|enable|has|hide|is|keep|mask|use|with)_", words)


def names_a_setting(name: str) -> bool:
    """Whether a name that looks secret is plainly that of a setting, as `MAX_TOKENS` and `PAD_TOKEN` are."""
    words = in_words(name)
    looks_secret = re.search(r"token|secret|passw|proxy|_key", words)
    return bool(looks_secret and _SETTING.fullmatch(words)) and not names_a_secret(name)


def describes_the_machine(name: str) -> bool:
    """Whether the variable configures the machine, as a proxy or a region does.

    Such a variable is part of the cache key, but a model may run with a different value than it was trained with.
    """
    return bool(_OF_THE_MACHINE.fullmatch(in_words(name)))
