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
# Takes the place of a checksum when the task sets a variable that the model's transform did not have in training.
UNSET = "unset"

# A job cannot ask Airflow what is secret, so these two variables tell it. The first lists the names of the variables
# that may be secret, separated by `=`, which no name can contain. The second is a JSON list of the known secrets that
# appear anywhere in the job's request, so it reveals nothing that Ray does not have already.
SECRET_NAMES_VARIABLE = "RAYXLA_SECRET_NAMES"
SECRET_VALUES_VARIABLE = "RAYXLA_SECRET_VALUES"

_SLOW_PREFIX = "scrypt-"
# A value this short, such as `1` or `128`, can be guessed from any checksum, so it gets a fast one instead of scrypt.
LONGEST_TRIVIAL_VALUE = 3
_FLAGS = ("", "0", "1", "true", "false", "yes", "no", "on", "off", "none")
_COMMON_WORD = re.compile(r"[A-Z]?[a-z]{1,12}|[A-Z]{1,12}|[\d.]{1,8}|.{1,4}")
# A secret that is shorter than this is hidden only where it appears as a whole word.
_SHORTEST_ANYWHERE = 6

# Keys in this package's messages. The first pattern matches text that only people read. The second matches references,
# such as URIs, that a later task needs unchanged.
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
# anaconda.org puts a token in the path, as /t/<token>. PyPI's /source/t/ is different: it holds the projects whose
# names start with t.
_PATH_TOKEN = re.compile(r"(?<!/source)/t/[\w-]{20,}(?![^/])")
_PARAMETER = re.compile(r"([^?&=]+)=([^&]*)")
_SECRET_PARAMETER = re.compile(
    r".*(token|secret|password|passwd|signature|credentials?|(api|access)[-_]?key(id)?)|auth|jwt|key|pwd|sig", re.I
)
# The parameters of a signed URL that change each time that it is signed.
_SIGNING_PARAMETER = re.compile(r"x-(amz|goog)-.*|expires|policy|key-pair-id|s[et]|sk[a-z]+", re.I)


def _is_literal(value: str) -> bool:
    return bool(value) and not _PLACEHOLDER.fullmatch(value)


def _hide_login(scheme: str, login: str) -> str:
    user, _, password = login.partition(":")
    if password not in ("", "x-oauth-basic"):
        return HIDDEN if _is_literal(password) else login
    # In an HTTP URL, a user name without a password is a token. In `ssh://git@host` it is only a name.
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
    """Replace the credentials in every URL of a JSON value by `HIDDEN`. A `${VARIABLE}` placeholder is kept."""
    if isinstance(value, dict):
        return {key: hide_in_urls(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [hide_in_urls(item) for item in value]
    return _URL.sub(_hide_url, value) if isinstance(value, str) else value


def is_flag(value: str) -> bool:
    """A value such as `true` is no secret, whatever its name."""
    return value.strip().lower() in _FLAGS


def distinctive(secrets: Iterable[str], public: str = "") -> list[str]:
    """The secrets that are unlikely to appear in a text by coincidence.

    A weak password such as `mlops` may also be the name of a bucket or a column, so it is left out. So is a secret that
    is part of the text `public`.
    """
    return [secret for secret in secrets if not _COMMON_WORD.fullmatch(secret) and secret not in public]


@lru_cache(maxsize=1024)
def written_forms(secret: str) -> frozenset[str]:
    """The forms in which a secret can appear: as it is, and escaped by `repr`, by JSON or for a URL."""
    raw = secret.encode(errors="replace")
    quoted = quote(raw), quote(raw, safe=""), quote_plus(raw)
    return frozenset({secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], *quoted})


def known_secrets_of_job(variables: Mapping[str, str]) -> list[str]:
    return list(json.loads(variables.get(SECRET_VALUES_VARIABLE, "[]")))


def secrets_of_job(variables: Mapping[str, str]) -> list[str]:
    """The values that a job with these environment variables hides in its messages, even if they only may be secret."""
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
    """Hide the `secrets` and the credentials of URLs in a text. Inside a job, that job's secrets are hidden too."""
    return _URL.sub(_hide_url, hide_values(text, [*secrets, *secrets_of_job(os.environ)]))


def hide_in_message(message: Any, secrets: Collection[str], *, prose_only: bool = False) -> Any:
    """Hide secrets in the JSON form of one of this package's messages, so that a program can still use it.

    In text for people, every secret is hidden. URIs and ids are not changed. In other strings, such as the names of
    metrics and columns, only the `distinctive` secrets are hidden, or none with `prose_only`.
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
    """Yield the location and the text of each string in nested dicts and lists, including the keys.

    A location reads like `op_kwargs['login']`.
    """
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
    """Fail the task if its result contains a secret. Masking it would give later tasks `***` instead of a value."""
    if place := find_secret(result, "result", distinctive(secrets, public)):
        raise ConfigurationError(
            f"The task's result holds a secret, in {place}. XCom and the store would keep it in plain text, and "
            "masking it would change what later tasks get. Leave it out of the result, and let those tasks read it "
            "from its connection or Variable."
        )


def without_secrets_or_refused(result: Json, secrets: Collection[str]) -> Json:
    """Mask the text for people in an operator's result, and refuse the result if a secret is anywhere else.

    URIs and ids are not searched. They come from the task's arguments, which were checked during planning.
    """
    masked: Json = hide_in_message(result, secrets, prose_only=True)
    refuse_secret_result({key: item for key, item in masked.items() if not _REFERENCE_KEY.fullmatch(key)}, secrets)
    return masked


@lru_cache(maxsize=256)
def _slow_checksum(name: str, plain_checksum: str) -> str:
    """A scrypt checksum, which costs 64 MB of memory for each guess.

    It is computed from the plain checksum instead of the value, so that a stored plain checksum can be compared with
    it.
    """
    salt = f"rayxla variable {name}".encode()
    key = hashlib.scrypt(plain_checksum.encode(), salt=salt, n=2**16, r=8, p=1, maxmem=2**27, dklen=16)
    return _SLOW_PREFIX + key.hex()


def variable_checksum(name: str, value: str) -> str:
    """The checksum that the store keeps in place of an environment variable's value.

    The value may be a secret that nobody has declared as one, so the checksum is slow: checking one value is cheap, but
    trying a list of guesses is not. It needs no key, so a service that loads the model can check it too.
    """
    return digest(value) if len(value) <= LONGEST_TRIVIAL_VALUE else _slow_checksum(name, digest(value))


def same_checksum(name: str, one: str, other: str) -> bool:
    """Whether two checksums are of the same value. Formats 1 and 2 stored plain checksums, never scrypt ones."""
    if one.startswith(_SLOW_PREFIX) == other.startswith(_SLOW_PREFIX):
        return one == other
    slow, plain = (one, other) if one.startswith(_SLOW_PREFIX) else (other, one)
    return slow == _slow_checksum(name, plain)


def is_checksum_of(name: str, checksum: str, value: str) -> bool:
    """Whether `checksum` is of `value`. Only format 1 included the credentials of a URL in the checksum."""
    return checksum == digest(value) or same_checksum(name, checksum, digest(hide_in_urls(value)))


@contextmanager
def without_untrained_variables(checksums: Mapping[str, str]) -> Iterator[None]:
    """Temporarily unset the environment variables that a model's transform did not have in training.

    A worker uses this while it runs the transform. They are restored afterwards, because the model itself may need
    them.
    """
    removed = {name: os.environ.pop(name) for name in checksums if checksums[name] == UNSET and name in os.environ}
    try:
        yield
    finally:
        os.environ.update(removed)


def check_variables(checksums: Mapping[str, str]) -> None:
    """Raise if this process's environment variables differ from those that a model's transform had in training."""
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
