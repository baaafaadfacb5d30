"""Searching a whole store for secrets."""

import hashlib
import io
import zipfile

from airflow_provider_rayxla.protocol.codec import digest


def _contents(name, content):
    yield name, name.encode() + content
    if zipfile.is_zipfile(io.BytesIO(content)):
        archive = zipfile.ZipFile(io.BytesIO(content))
        for member in archive.namelist():
            yield from _contents(f"{name}!{member}", archive.read(member))


def _forms(secret):
    return secret, digest(secret), hashlib.sha256(secret.encode()).hexdigest()[:32]


def found_in_store(storage, root, secrets):
    """Each secret with each object that has it, plain or hashed, in its name or content or inside it as an archive."""
    entries = list(storage.list(f"{root}/"))
    assert entries
    return [
        (secret, name)
        for entry in entries
        for name, content in _contents(entry.uri, storage.read(entry.uri))
        for secret in secrets
        if any(form.encode() in content for form in _forms(secret))
    ]
