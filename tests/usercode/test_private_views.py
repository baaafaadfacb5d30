"""A folder argument for a user who is not root. Real workers are in tests/cluster/runtime/test_object_store.py."""

import subprocess
import sys

NOT_ROOT = """
import os, tempfile
from airflow_provider_rayxla.store import node_cache, private_views

if os.getuid() == 0:
    os.setuid(65534)
with tempfile.TemporaryDirectory(dir="/tmp") as cache:
    os.environ[node_cache.FOLDER_VARIABLE] = cache
    own = private_views.own_folder("key", lambda folder: (folder / "file").write_text("given"))
    assert (own / "file").stat().st_nlink == 2
    try:
        (own / "file").write_text("changed")
    except PermissionError:
        (own / "file").unlink()
    print((private_views.own_folder("key", print) / "file").read_text())
"""


def test_a_folders_files_are_shared_and_cannot_be_changed_for_the_next_reader():
    done = subprocess.run([sys.executable, "-c", NOT_ROOT], capture_output=True, text=True)

    assert done.stdout == "given\n", done.stderr
