"""A storage that counts what is asked of it."""

from collections import Counter

from airflow_provider_rayxla.store.backends.storage import Storage


class CountingStorage(Storage):
    """`counts` has the requests but for listings, and the bytes that were read and written."""

    def __init__(self, *args):
        super().__init__(*args)
        self.log = []

    def counts(self, action):
        self.log.clear()
        action()
        totals = Counter(requests=len(self.log))
        for kind, size in self.log:
            totals[kind] += size
        return totals

    def read(self, uri):
        self.log.append(entry := ["read", 0])
        entry[1] = len(data := super().read(uri))
        return data

    def write(self, uri, data):
        self.log.append(("written", len(data)))
        super().write(uri, data)

    def create(self, uri, data):
        self.log.append(("written", len(data)))
        return super().create(uri, data)

    def stat(self, uri):
        self.log.append(("read", 0))
        return super().stat(uri)

    def download(self, uri, path, etag=None):
        super().download(uri, path, etag)
        self.log.append(("read", path.stat().st_size))
