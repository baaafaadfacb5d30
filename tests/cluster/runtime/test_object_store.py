"""Object arguments on real Ray workers: shared until one is changed, and then changed for that worker alone."""

import subprocess
import sys

import pytest

from airflow_provider_rayxla.local.ray import RayCluster

DRIVER = """
import tempfile
from pathlib import Path

import numpy as np, pyarrow as pa, ray, torch
from airflow_provider_rayxla.cluster.runtime import object_store


@ray.remote
class Worker:
    def load(self, value, folder):
        self.value, self.folder = object_store.get(value[0]), Path(object_store.get(folder[0]))

    def views(self):
        value = self.value
        arrays = [value["array"], value["state"]["means"][0], value["columns"], value["table"]["c"].chunk(0).to_numpy()]
        return [value["tensor"], *map(torch.from_numpy, arrays)]

    def read(self):
        files = {path.name: path.read_text() for path in self.folder.iterdir()}
        return [int(view.sum()) for view in self.views()], files

    def change(self):
        for view in self.views():
            view.data.mul_(2)
        (self.folder / "gone").unlink()
        (self.folder / "new").write_text("new")
        try:
            (self.folder / "kept").write_text("changed")
        except PermissionError:
            pass

    def own_kilobytes(self):
        blocks = Path("/proc/self/smaps").read_text().split("/buffers\\n")[1:]
        assert blocks
        return sum(int(block.split("Anonymous:")[1].split()[0]) for block in blocks)


ray.init()
size = 1 << 20
value = {
    "tensor": torch.ones(8, dtype=torch.bfloat16),
    "array": np.ones(size),
    "state": {"means": [np.ones(3)], "empty": np.ones(0)},
    "columns": np.ones((2, 3), order="F"),
    "table": pa.table({"c": [1, 1]}),
}
folder = Path(tempfile.mkdtemp())
for name in ("kept", "gone"):
    (folder / name).write_text(name)
references = [object_store.put(value, "checksum")], [object_store._put_folder(folder, "checksum", "")]
original = ([8, size, 3, 6, 2], {"kept": "kept", "gone": "gone"})

first, second, late = Worker.remote(), Worker.remote(), Worker.remote()
ray.get([worker.load.remote(*references) for worker in (first, second)])
assert ray.get(first.read.remote()) == original
ray.get(first.change.remote())
ray.get(late.load.remote(*references))

assert ray.get(first.read.remote())[0] == [2 * total for total in original[0]]
assert ray.get([second.read.remote(), late.read.remote()]) == [original, original]
assert ray.get(first.own_kilobytes.remote()) >= 8 * 1024
assert ray.get(second.own_kilobytes.remote()) == 0
"""


@pytest.mark.slow
@pytest.mark.services
def test_a_worker_that_changes_an_argument_changes_only_its_own(tmp_path):
    with RayCluster(tmp_path / "ray", env={"RAYXLA_CACHE_DIR": str(tmp_path / "node")}) as cluster:
        done = subprocess.run([sys.executable, "-c", DRIVER], env=cluster.env, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
