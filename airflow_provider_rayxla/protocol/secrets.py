"""Keeping secrets out of the store and of XCom, and checking variables whose values are not stored."""

import hashlib
import json
import os
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any
from urllib.parse import quote, quote_plus

from airflow_provider_rayxla.protocol.codec import Json, digest
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.protocol.secret_names import describes_the_machine, names_a_secret, names_a_setting

HIDDEN = "***"
# In place of a checksum: the task has this variable, but the model's transform was trained without it.
UNSET = "unset"

# A job has no Airflow to ask, so these two variables tell it what is secret. The first has the names of the
# variables that may be secret, with `=` between them, which no name can hold. The second has a JSON list of the known
# secrets that are anywhere in the job's request, and which Ray therefore has anyway.
SECRET_NAMES_VARIABLE = "RAYXLA_SECRET_NAMES"
SECRET_VALUES_VARIABLE = "RAYXLA_SECRET_VALUES"

_SLOW_PREFIX = "scrypt-"
# No checksum could hide a value of this length, such as `1` or `128`, so no time is spent on trying.
LONGEST_TRIVIAL_VALUE = 3
_FLAGS = ("", "0", "1", "true", "false", "yes", "no", "on", "off", "none")
_COMMON_WORD = re.compile(r"[A-Z]?[a-z]{1,12}|[A-Z]{1,12}|[\d.]{1,8}|.{1,4}")
# A shorter secret is hidden only where it stands as a word of its own.
_SHORTEST_ANYWHERE = 6

# The keys of our own messages whose texts only people read, and those that name something for a later task.
_PROSE_KEY = re.compile(r"message|traceback|detail|cause|warnings?|(\w+_)?reason")
_REFERENCE_KEY = re.compile(r"(\w+_)?(uri|url|id|cursor)|uses|checkpoint|alias|aliases|model_name")
_BUCKET = re.compile(r"\b(s3|gs)://[\w.-]+(?=/|$)")

_URL = re.compile(
    r"""(?P<scheme>\w{1,20}):// (?:(?P<login>[^/\s"]*)@)?
    (?P<path>(?:(?!\w{1,20}://)[^?\s"'])*)  # up to the next URL of a list
    (?P<query>\?[^#\s"']*)?""",
    re.VERBOSE,
)
_PLACEHOLDER = re.compile(r"\$\{\w+\}|\$[A-Z_]+")
# anaconda.org's form. Under source/t/, PyPI has the projects that start with that letter.
_PATH_TOKEN = re.compile(r"(?<!/source)/t/[\w-]{20,}(?![^/])")
_PARAMETER = re.compile(r"([^?&=]+)=([^&]*)")
_SECRET_PARAMETER = re.compile(
    r".*(token|secret|password|passwd|signature|credentials?|(api|access)[-_]?key(id)?)|auth|jwt|key|pwd|sig", re.I
)
# What a signed URL gets anew with each signature.
_SIGNING_PARAMETER = re.compile(r"x-(amz|goog)-.*|expires|policy|key-pair-id|s[et]|sk[a-z]+", re.I)


def _is_literal(value: str) -> bool:
    return bool(value) and not _PLACEHOLDER.fullmatch(value)


def _hide_login(scheme: str, login: str) -> str:
    user, _, password = login.partition(":")
    if password not in ("", "x-oauth-basic"):
        return HIDDEN if _is_literal(password) else login
    # Over HTTP a user alone is a token. In `ssh://git@host` it is only a name.
    return HIDDEN if scheme.lower() in ("http", "https") and _is_literal(user) else login


def _hide_query(query: str) -> str:
    given = [name for name, value in _PARAMETER.findall(query) if _is_literal(value)]
    hidden = set(filter(_SECRET_PARAMETER.fullmatch, given))
    if hidden:
        hidden.update(filter(_SIGNING_PARAMETER.fullmatch, given))
    return _PARAMETER.sub(lambda found: f"{found[1]}={HIDDEN}" if found[1] in hidden else found[0], query)


def _hide_url(url: re.Match[str]) -> str:
    login = "" if url["login"] is None else f"{_hide_login(url['scheme'], url['login'])}@"
    path = _PATH_TOKEN.sub(f"/t/{HIDDEN}", url["path"])
    return f"{url['scheme']}://{login}{path}{_URL.sub(_hide_url, _hide_query(url['query'] or ''))}"


def hide_in_urls(value: Any) -> Any:
    """A JSON value whose URLs have `HIDDEN` for their credentials. A `${VARIABLE}` in their place stays."""
    if isinstance(value, dict):
        return {key: hide_in_urls(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [hide_in_urls(item) for item in value]
    return _URL.sub(_hide_url, value) if isinstance(value, str) else value


def is_flag(value: str) -> bool:
    """A value such as `true` is no secret, whatever its name."""
    return value.strip().lower() in _FLAGS


def distinctive(secrets: Iterable[str], public: str = "") -> list[str]:
    """The secrets that no text holds by chance.

    A weak password such as `mlops` may also be the name of a bucket or a column. So may one that is part of `public`.
    """
    return [secret for secret in secrets if not _COMMON_WORD.fullmatch(secret) and secret not in public]


@lru_cache(maxsize=1024)
def written_forms(secret: str) -> frozenset[str]:
    """A secret as it is, and as `repr`, JSON and a URL write it."""
    raw = secret.encode(errors="replace")
    quoted = quote(raw), quote(raw, safe=""), quote_plus(raw)
    return frozenset({secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], *quoted})


def known_secrets_of_job(variables: Mapping[str, str]) -> list[str]:
    return list(json.loads(variables.get(SECRET_VALUES_VARIABLE, "[]")))


def secrets_of_job(variables: Mapping[str, str]) -> list[str]:
    """All that a job with these environment variables keeps out of texts for people, doubtful values included."""
    named = [variables.get(name, "").strip() for name in variables.get(SECRET_NAMES_VARIABLE, "").split("=")]
    return [value for value in (*named, *known_secrets_of_job(variables)) if not is_flag(value)]


def hide_values(text: str, secrets: Iterable[str]) -> str:
    forms = {form for secret in secrets for form in written_forms(secret) if form in text}
    # The longest first, so that a secret that starts with another leaves no remainder.
    for form in sorted(forms, key=lambda form: (-len(form), form)):
        if len(form) >= _SHORTEST_ANYWHERE:
            text = text.replace(form, HIDDEN)
        else:
            text = re.sub(rf"(?<![^\W_]){re.escape(form)}(?![^\W_])", HIDDEN, text)
    return text


def hide_in_text(text: str, secrets: Iterable[str] = ()) -> str:
    """Text for people, without the `secrets`, the credentials of URLs and, in a job, the job's own secrets."""
    return _URL.sub(_hide_url, hide_values(text, [*secrets, *secrets_of_job(os.environ)]))


def hide_in_message(message: Any, secrets: Collection[str], *, prose_only: bool = False) -> Any:
    """One of our messages, as JSON, without secrets and still fit for a program to read.

    Prose loses every secret. URIs and ids stay whole. Other texts, such as the names of metrics and columns, lose the
    `distinctive` secrets, unless `prose_only`.
    """
    unmistakable = [] if prose_only else distinctive(secrets)

    def hide(value: Any, key: str) -> Any:
        if _REFERENCE_KEY.fullmatch(key):
            return value
        if isinstance(value, dict):
            return {hide(name, ""): hide(item, str(name)) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [hide(item, key) for item in value]
        if not isinstance(value, str):
            return value
        return hide_in_text(value, secrets) if _PROSE_KEY.fullmatch(key) else hide_values(value, unmistakable)

    return hide(message, "")


def texts_in(value: Any, place: str) -> Iterator[tuple[str, str]]:
    """Each text in nested dicts and lists, the keys too, after its place, such as `op_kwargs['login']`."""
    if isinstance(value, str):
        yield place, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from texts_in(key, f"a key of {place}")
            yield from texts_in(item, f"{place}[{key!r}]")
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            if not isinstance(item, int | float):
                yield from texts_in(item, f"{place}[{index}]")


def find_secret(value: Any, place: str, secrets: Iterable[str]) -> str | None:
    """The first place in `value` that holds one of the `secrets`. The name of a bucket is never a secret."""
    forms = {form for secret in secrets for form in written_forms(secret)}
    if not forms:
        return None
    pattern = re.compile("|".join(map(re.escape, forms)))
    for found, text in texts_in(value, place):
        if pattern.search(text) and pattern.search(_BUCKET.sub("", text)):
            return hide_values(found, forms)
    return None


def refuse_secret_result(result: Any, secrets: Iterable[str], public: str = "") -> None:
    """A later task uses a result, and must not get `***` in place of a value. So the task fails instead."""
    if place := find_secret(result, "result", distinctive(secrets, public)):
        raise ConfigurationError(
            f"The task's result holds a secret, in {place}. XCom and the store would keep it in plain text, and "
            "masking it would change what later tasks get. Leave it out of the result, and let those tasks read it "
            "from its connection or Variable."
        )


def without_secrets_or_refused(result: Json, secrets: Collection[str]) -> Json:
    """One of our results, with its prose masked. Its URIs and ids come from arguments, which planning has checked."""
    masked: Json = hide_in_message(result, secrets, prose_only=True)
    refuse_secret_result({key: item for key, item in masked.items() if not _REFERENCE_KEY.fullmatch(key)}, secrets)
    return masked


@lru_cache(maxsize=256)
def _slowed(name: str, plain_checksum: str) -> str:
    """scrypt, with 64 MB for each guess. It starts from the plain checksum, so that one of those can be compared."""
    salt = f"rayxla variable {name}".encode()
    key = hashlib.scrypt(plain_checksum.encode(), salt=salt, n=2**16, r=8, p=1, maxmem=2**27, dklen=16)
    return _SLOW_PREFIX + key.hex()


def variable_checksum(name: str, value: str) -> str:
    """What the store keeps of a variable that counts. The value may be a secret that nobody has declared as one.

    Checking one value is cheap, and trying a list of guesses is not. It needs no key, so a service can do it too.
    """
    return digest(value) if len(value) <= LONGEST_TRIVIAL_VALUE else _slowed(name, digest(value))


def same_checksum(name: str, one: str, other: str) -> bool:
    """Whether two checksums stand for one value. Formats 1 and 2 have the plain checksums of all values."""
    if one.startswith(_SLOW_PREFIX) == other.startswith(_SLOW_PREFIX):
        return one == other
    slow, plain = (one, other) if one.startswith(_SLOW_PREFIX) else (other, one)
    return slow == _slowed(name, plain)


def is_checksum_of(name: str, checksum: str, value: str) -> bool:
    """Credentials in a URL are no part of a checksum, except in format 1."""
    return checksum == digest(value) or same_checksum(name, checksum, digest(hide_in_urls(value)))


@contextmanager
def without_untrained_variables(checksums: Mapping[str, str]) -> Iterator[None]:
    """For a job's worker, while it runs a model's transform. The model itself may need these variables afterwards."""
    removed = {name: os.environ.pop(name) for name in checksums if checksums[name] == UNSET and name in os.environ}
    try:
        yield
    finally:
        os.environ.update(removed)


def check_variables(checksums: Mapping[str, str]) -> None:
    """Refuse to run a model's transform in this process with other variables than it had in training."""
    declared = os.environ.get(SECRET_NAMES_VARIABLE, "").split("=")
    for name, checksum in checksums.items():
        if describes_the_machine(name) or name in declared or checksum == UNSET:
            continue
        value, unrecorded = os.environ.get(name), checksum.startswith(HIDDEN)
        said = f"The model's transform ran with the variable {name}"
        if names_a_secret(name) or (unrecorded and not names_a_setting(name)):
            if value is None:
                warnings.warn(f"{said}, a secret that is unset here.", stacklevel=4)
        elif value is None or not (unrecorded or is_checksum_of(name, checksum, value)):
            raise ConfigurationError(
                f"{said}, which {'is unset' if value is None else 'has another value'} here. Set it as "
                "runtime_env['env_vars'] did in training. If it is a credential that changes no row, name it in the "
                f"variable {SECRET_NAMES_VARIABLE}, with `=` between several names."
            )
