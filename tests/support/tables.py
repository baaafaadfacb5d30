"""Delta and Iceberg tables on the local S3 server, written and read by their own libraries."""

import base64
import json
import uuid
import zlib

import deltalake
import pyarrow as pa
import pyarrow.parquet as pq
from pyiceberg.catalog import load_catalog
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyroaring import BitMap64

from airflow_provider_rayxla.store.backends.storage import Storage
from tests.support import data

_LETTERS = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"
_Z85 = bytes.maketrans(
    _LETTERS + b"!#$%&()*+-;<=>?@^_`{|}~", _LETTERS[:10] + _LETTERS[36:] + _LETTERS[10:36] + b".-:+=^!/*?&<>()[]{}@%$#"
)


class Delta:
    def __init__(self, s3, rows, by=None, root=None, **properties):
        self.root, self.storage = root or f"{data.raw_prefix()}/table", Storage(s3.client)
        # Without the endpoint and keys, deltalake would ask the cloud's metadata address.
        self.access = {**s3.env, "AWS_ALLOW_HTTP": "true"} if "://" in self.root else None
        self.arguments = {"source": self.root}
        self.append(rows, partition_by=by, configuration=properties or None)

    @property
    def table(self):
        return deltalake.DeltaTable(self.root, storage_options=self.access)

    @property
    def version(self):
        return self.table.version()

    def append(self, rows, **options):
        deltalake.write_deltalake(self.root, rows, mode="append", storage_options=self.access, **options)

    def add_columns(self, rows):
        self.append(rows, schema_mode="merge")

    def delete(self, condition):
        self.table.delete(condition)

    def rows(self):
        return pa.table(self.table.scan())

    def actions(self, kind):
        commits = [entry.uri for entry in self.storage.list(f"{self.root}/_delta_log/") if entry.uri.endswith(".json")]
        lines = [json.loads(line) for uri in commits for line in self.storage.read(uri).splitlines()]
        return [line[kind] for line in lines if kind in line]

    def commit(self, *actions):
        """For what Spark writes, and deltalake only reads."""
        self.storage.write(
            f"{self.root}/_delta_log/{self.version + 1:020}.json", "\n".join(map(json.dumps, actions)).encode()
        )

    def rename(self, old, new):
        metadata = self.actions("metaData")[-1]
        self.commit(
            {"metaData": {**metadata, "schemaString": metadata["schemaString"].replace(f'"{old}"', f'"{new}"')}}
        )

    def delete_positions(self, positions):
        """Of the file that was added last."""
        added, name = self.actions("add")[-1], uuid.uuid4()
        bitmap = (1681511377).to_bytes(4, "little") + BitMap64(positions).serialize()
        content = b"\1" + len(bitmap).to_bytes(4) + bitmap + zlib.crc32(bitmap).to_bytes(4)
        self.storage.write(f"{self.root}/deletion_vector_{name}.bin", content)
        vector = {"storageType": "u", "pathOrInlineDv": base64.b85encode(name.bytes).translate(_Z85).decode()}
        vector |= {"offset": 1, "sizeInBytes": len(bitmap), "cardinality": len(positions)}
        removed = {key: added[key] for key in ("path", "dataChange", "deletionVector") if added.get(key)}
        self.commit({"remove": removed}, {"add": {**added, "deletionVector": vector}})


class Iceberg:
    def __init__(self, s3, rows, by=None, *, folder):
        self.storage, name = Storage(s3.client), {"name": "tests", "uri": f"sqlite:///{folder}/catalog.db"}
        access = {"endpoint": s3.endpoint, "region": s3.region}
        access |= {"access-key-id": s3.access_key, "secret-access-key": s3.secret_key}
        catalog = load_catalog(**name, warehouse=data.raw_prefix(), **{f"s3.{key}": access[key] for key in access})
        catalog.create_namespace_if_not_exists("shop")
        self.table = catalog.create_table(identifier := f"shop.t{uuid.uuid4().hex[:6]}", rows.schema)
        self.root = self.table.location()
        self.arguments = {"source": identifier, "format": "iceberg", "read_options": {"catalog": name}}
        for column in by or ():
            self.table.update_spec().add_identity(column).commit()
        self.append(rows)

    @property
    def version(self):
        return self.table.current_snapshot().snapshot_id

    def append(self, rows):
        self.table.append(rows)

    def add_columns(self, rows):
        self.table.update_schema().union_by_name(rows.schema).commit()
        self.append(rows)

    def delete(self, condition):
        self.table.delete(condition)

    def rows(self):
        return self.table.scan().to_arrow()

    def rename(self, old, new):
        (path,) = (name for name in self.table.schema().column_names if name.split(".")[-1] == old)
        self.table.update_schema().rename_column(path, new).commit()

    def delete_positions(self, positions, content=DataFileContent.POSITION_DELETES):
        """Of the file that was added last. PyIceberg reads such deletes, but has no call to write them."""
        file, uri = next(iter(self.table.scan().plan_files())).file, f"{self.root}/data/{uuid.uuid4()}-deletes.parquet"
        pq.write_table(
            pa.table({"file_path": [file.file_path] * len(positions), "pos": positions}),
            sink := pa.BufferOutputStream(),
        )
        self.storage.write(uri, stored := sink.getvalue().to_pybytes())
        facts = {"record_count": len(positions), "file_size_in_bytes": len(stored), "partition": file.partition}
        deletes = DataFile.from_args(content=content, file_path=uri, file_format=FileFormat.PARQUET, **facts)
        deletes.spec_id = file.spec_id
        with self.table.transaction() as change, change.update_snapshot().fast_append() as snapshot:
            snapshot.append_data_file(deletes)
