"""Taking secrets out of what is written to the store."""

import os
import re
from typing import Any
from urllib.parse import quote

HIDDEN = "***"

# Tells a job which of its variables are secret: their names, with `=` between them, which no name can hold.
SECRET_NAMES_VARIABLE = "RAYXLA_SECRET_NAMES"
# A shorter value, such as `false` or `128`, would be found in text that has nothing to do with it.
_SHORTEST_SECRET = 6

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


def hide_in_text(text: str) -> str:
    """Without the credentials of URLs and, in a job, without the values of its secret variables."""
    values = (os.environ.get(name, "").strip() for name in os.environ.get(SECRET_NAMES_VARIABLE, "").split("="))
    long_enough = [value for value in values if len(value) >= _SHORTEST_SECRET]
    forms = {form for value in long_enough for form in (value, repr(value)[1:-1], quote(value, safe=""))}
    for form in sorted(forms, key=len, reverse=True):
        text = text.replace(form, HIDDEN)
    return _URL.sub(_hide_url, text)
