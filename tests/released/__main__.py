"""`python -m tests.released`: record what the imported version of the package promises.

A record is made once, with the release that it is named for, and is never written again.
"""

import io
import json
import os
import sys
import tempfile
import zipfile
from pathlib import Path

from airflow_provider_rayxla.local import stack
from airflow_provider_rayxla.local.isolation import GUARDS, is_foreign
from airflow_provider_rayxla.local.s3 import S3Server

OPENED = {
    "open_dataset": ["state", "files", "rows", "to_arrow"],
    "open_checkpoint": ["metadata", "state", "download", "load_model"],
}


def record_surface():
    import airflow_provider_rayxla as package
    from tests.released import cases, surface

    results = {"open_dataset": cases.DATASET, "open_checkpoint": cases.TRAINED}
    opened = {name: getattr(package, name)(result, aws_conn_id="aws_default") for name, result in results.items()}
    return {
        "names": {path: surface.describe(surface.resolve(path)) for path in surface.public_paths()},
        "opened": {name: surface.members(opened[name], members) for name, members in OPENED.items()},
        "commands": surface.commands(),
        "provider": surface.provider(),
        "views": surface.views(),
    }


def record_job(s3, ray, folder, name):
    """All that the task left behind when it deferred: in Airflow, on the cluster and in the store."""
    from tests.released import cases
    from tests.released.task_instance import TaskInstance

    instance = TaskInstance(folder, name)
    deferral = instance.defer(cases.operator(*cases.JOBS[name]))
    request = ray.requests[-1]
    request["runtime_env"]["env_vars"].pop("AWS_ENDPOINT_URL_S3", None)
    instance.xcom["rayxla_job_url"] = instance.xcom["rayxla_job_url"].replace(ray.url, "")
    job = f"{cases.STORE}/jobs/{request['submission_id']}"
    files = {file: json.loads(cases.read(s3, f"{job}/{file}")) for file in cases.stored(s3, job)}
    return {"state": instance.state, "xcom": instance.xcom, "deferral": deferral, "request": request, "files": files}


def record_dataset(s3, folder, name):
    from tests.released import cases
    from tests.support.preprocessing import Preprocessor

    store = f"s3://mlops/{name.replace(' ', '-')}"
    Preprocessor(s3, store, folder)(**cases.DATASETS[name])
    return [file for file in cases.stored(s3, store) if not file.startswith(("jobs/", "used/"))]


def record_name(ray, folder, names):
    from tests.released import cases
    from tests.released.task_instance import TaskInstance

    TaskInstance(folder, "manual__2030-01-01T00:00:00+00:00", **names).defer(cases.operator(*cases.JOBS["command"]))
    return ray.requests[-1]["submission_id"].rpartition("-")[0]


def record_move(s3, folder, name):
    from tests.released import cases
    from tests.released.task_instance import TaskInstance

    instance, (kind, arguments) = TaskInstance(folder, name), cases.MOVES[name]
    result = instance.execute(cases.operator(kind, arguments))
    file = f"models/{arguments['model_name']}/production/{result['version']:08d}.json"
    entry = json.loads(cases.read(s3, f"{cases.STORE}/{file}"))
    return {"state": instance.state, "result": result, "file": file, "entry": entry}


def compressed(archive):
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(archive)) as source, zipfile.ZipFile(buffer, "w") as target:
        for entry in source.infolist():
            target.writestr(entry, source.read(entry), zipfile.ZIP_DEFLATED, 9)
    return buffer.getvalue()


def record(s3, folder):
    import pyarrow

    from tests.released import cases
    from tests.released.task_instance import connections, idle_ray
    from tests.support import data

    if cases.RECORDED.exists():
        sys.exit(f"{cases.RECORDED} exists, and must stay as it is.")
    cases.lay_out(s3, folder)
    with idle_ray() as ray, connections(s3, ray):
        records = {
            "surface": record_surface(),
            "jobs": {name: record_job(s3, ray, folder, name) for name in cases.JOBS},
            "names": {name: record_name(ray, folder, names) for name, names in cases.NAMES.items()},
            "moves": {name: record_move(s3, folder, name) for name in cases.MOVES},
            "datasets": {
                "pyarrow": pyarrow.__version__,
                "files": {name: record_dataset(s3, folder, name) for name in cases.DATASETS},
            },
        }
    # A line for each case: short, and still a diff that names what was touched.
    files = {
        f"{name}.json": "{\n" + ",\n".join(json.dumps({key: body[key]})[1:-1] for key in body) + "\n}\n"
        for name, body in records.items()
    }
    files["surface.json"] = json.dumps(records["surface"], indent=1) + "\n"
    files |= {f"packages/{name}": archive for name, archive in ray.packages.items()}
    package = records["jobs"]["train"]["request"]["runtime_env"]["py_modules"][0].removeprefix("gcs://")
    files[f"packages/{package}"] = compressed(ray.packages[package])
    data.write_files(cases.RECORDED, files)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home, S3Server(Path(home, "s3")) as server:
        # Before Airflow is imported, which is why the functions above import it late.
        for variable in list(filter(is_foreign, os.environ)):
            del os.environ[variable]
        os.environ.update(GUARDS, AIRFLOW_HOME=home, RAYXLA_CACHE_DIR=f"{home}/node-cache")
        os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
        stack.create_buckets(server)
        record(server, Path(home, "dags"))
