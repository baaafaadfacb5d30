import copy
import hashlib
import io
import pickle
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from textwrap import dedent
from threading import Barrier

import pytest
import torch

from airflow_provider_rayxla import open_checkpoint
from airflow_provider_rayxla.checkpoints.checkpoint import Checkpoint
from airflow_provider_rayxla.protocol.errors import ConfigurationError
from airflow_provider_rayxla.store.backends.storage import Storage
from airflow_provider_rayxla.store.root import Store
from airflow_provider_rayxla.usercode import building, objects
from airflow_provider_rayxla.usercode.archived_code import archived_code
from tests.support.checkpoints import metadata


@pytest.fixture
def store_code(tmp_path):
    def store(files):
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as file:
            for name, text in {**files, "unique.txt": str(tmp_path)}.items():
                file.writestr(name, dedent(text))
        path = tmp_path / f"{hashlib.sha256(buffer.getvalue()).hexdigest()[:32]}.zip"
        path.write_bytes(buffer.getvalue())
        return str(path)

    return store


@pytest.fixture
def archive(store_code):
    return lambda files: archived_code(Storage(), store_code(files))


@pytest.fixture(autouse=True)
def forget_plain_names():
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("entry", "helper", "kit", "loose", "deep")]:
        del sys.modules[name]


def project(owner, body=""):
    value = f"OWNER = {owner!r}\nclass Thing:\n    owner = OWNER\n"
    return {
        "entry.py": "def run():\n" + "".join(f"    {line}\n" for line in body.split("; ")) + "    pass",
        "helper.py": value,
        "kit/__init__.py": "",
        "kit/part.py": value,
        "kit/relative.py": "from .part import OWNER",
        "kit/absolute.py": "from kit.part import OWNER",
        "kit/star.py": "from helper import *",
        "kit/owner.txt": owner,
        "loose/inner/part.py": value,
        "src/deep.py": "from helper import OWNER",
    }


@pytest.fixture
def host(tmp_path, monkeypatch):
    """The program that loads the archives has modules of all the same names."""
    for name, text in {**project("host"), "deep.py": "OWNER = 'host'"}.items():
        (tmp_path / "host" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "host" / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "host")


HERE = "import sys, pathlib; here = pathlib.Path(__file__).parent"
IMPORTS = [
    "import helper; return helper.OWNER",
    "import kit.part; return kit.part.OWNER",
    "import kit.part as part; return part.OWNER",
    "from kit import part; return part.OWNER",
    "from kit.relative import OWNER; return OWNER",
    "from kit.absolute import OWNER; return OWNER",
    "from kit.star import OWNER; return OWNER",
    "import loose.inner.part; return loose.inner.part.OWNER",
    "from loose.inner import part; return part.OWNER",
    "return __import__('helper').OWNER",
    "scope = {'__builtins__': __builtins__}; exec('import helper', scope); return scope['helper'].OWNER",
    "import importlib.util; return importlib.import_module('kit.part').OWNER",
    "from importlib import import_module; return import_module('.part', 'kit').OWNER",
    f"{HERE}; sys.path.insert(0, str(here / 'src')); import deep; sys.path.pop(0); return deep.OWNER",
    f"{HERE}; sys.path.append(str(here / 'kit' / '..' / 'src')); import deep; return deep.OWNER",
    "import sys; sys.path = ['src', *sys.path]; import deep; return deep.OWNER",
    f"{HERE}; return (here / 'kit' / 'owner.txt').read_text()",
    "import importlib.resources, kit; return importlib.resources.files(kit).joinpath('owner.txt').read_text()",
]


@pytest.mark.parametrize("host_first", [True, False])
@pytest.mark.parametrize("body", IMPORTS)
def test_each_archive_and_the_host_run_their_own_modules(archive, host, body, host_first):
    def hosts():
        return {import_module(name).OWNER for name in ("helper", "kit.part", "loose.inner.part", "deep")}

    path = list(sys.path)
    assert not host_first or hosts() == {"host"}
    runs = [building.resolve("entry:run", "model", archive(project(owner, body))) for owner in ("old", "new")]

    assert [run() for run in runs * 2] == ["old", "new"] * 2
    assert (hosts(), sys.path) == ({"host"}, path)


@pytest.mark.parametrize(
    "body",
    [
        "import pickle; return pickle.loads(b'chelper\\nThing\\n.').owner",
        "import pickle; return pickle._loads(b'ckit.part\\nThing\\n.').owner",
        "import pkgutil; return pkgutil.resolve_name('kit.part.Thing').owner",
        "import pydoc; return pydoc.locate('loose.inner.part.Thing').owner",
        "import importlib.resources; return importlib.resources.files('kit').joinpath('owner.txt').read_text()",
        "import pkgutil; return pkgutil.get_data('kit', 'owner.txt').decode()",
    ],
)
def test_a_library_that_imports_by_name_finds_the_module_of_the_archive_that_called_it(archive, body):
    runs = [building.resolve("entry:run", "model", archive(project(owner, body))) for owner in ("old", "new")]

    assert [run() for run in runs * 2] == ["old", "new"] * 2


MODEL = """
    import lightning, torch

    class Model(lightning.LightningModule):
        def __init__(self, width=1):
            super().__init__()
            self.save_hyperparameters()
            self.layer = Layer()

        def owner(self):
            from helper import OWNER
            return OWNER

    class Layer(torch.nn.Module):
        def forward(self, x):
            return x * {factor}
"""


def test_two_checkpoints_with_modules_of_one_name_each_run_their_own(store_code, host, tmp_path):
    store, file, models = Store(Storage(), str(tmp_path / "store")), tmp_path / "model.ckpt", []
    torch.save({"state_dict": {}}, file)
    for owner, factor in (("old", 2), ("new", 3)):
        code_uri = store_code({**project(owner), "entry.py": MODEL.format(factor=factor)})
        record = metadata(model="entry:Model", code_uri=code_uri, model_kwargs={}, object_args={})
        published = Checkpoint.publish(store, file, store.uri("runs", owner, "model.ckpt"), record)
        models.append(open_checkpoint(published.uri).load_model())

    for copies in (models, copy.deepcopy(models), pickle.loads(pickle.dumps(models))):
        assert [model.owner() for model in copies] == ["old", "new"]
    assert [torch.jit.script(model.layer)(torch.ones(1)).item() for model in models] == [2, 3]


def test_threads_that_open_and_import_at_once_each_get_their_own(store_code, host):
    uris = [store_code(project(str(n), "from kit.absolute import OWNER; return OWNER")) for n in range(4)] * 3
    together = Barrier(len(uris))

    def run(uri):
        together.wait()
        code = archived_code(Storage(), uri)
        return code, objects.build("entry:run", {}, "model", code), import_module("kit.absolute").OWNER

    with ThreadPoolExecutor(len(uris)) as pool:
        codes, owners, hosts = zip(*pool.map(run, uris), strict=True)

    assert (len(set(codes)), "".join(owners), set(hosts)) == (4, "0123" * 3, {"host"})


def test_objects_of_archived_classes_are_copied_and_pickled_even_to_a_spawned_process(archive):
    source = """
        from __future__ import annotations
        import dataclasses, typing

        @dataclasses.dataclass
        class Settings:
            width: int
            shared: typing.ClassVar[int] = 0

            def owner(self):
                import helper
                return helper.OWNER
    """
    settings = objects.build("entry:Settings", {"width": "3"}, "model", archive({**project("old"), "entry.py": source}))
    child = "import pickle, sys; print(pickle.load(sys.stdin.buffer).owner())"

    assert settings == copy.deepcopy(settings) == pickle.loads(pickle.dumps(settings)) == type(settings)(3)
    assert subprocess.check_output([sys.executable, "-c", child], input=pickle.dumps(settings)) == b"old\n"


def test_installed_packages_give_way_to_an_archives_modules_only_where_they_did_in_the_job(archive):
    code = archive({"pytest/rows.py": "", "json/a.json": "", "pathspec.py": "", "time.py": "", "src/csv.py": ""})
    code.import_module("sys").path.append("src")

    for name in ("pytest", "json", "time", "csv"):
        assert code.import_module(name) is import_module(name)
    assert code.import_module("pathspec").__file__ == str(code.folder / "pathspec.py")


def test_a_namespace_package_is_shared_with_its_installed_parts(archive, tmp_path, monkeypatch):
    (tmp_path / "site-packages/loose").mkdir(parents=True)
    (tmp_path / "site-packages/loose/library.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    code = archive(
        project("old", "from loose import library; from loose.inner import part; return library, part.OWNER")
    )

    assert objects.build("entry:run", {}, "model", code) == (import_module("loose.library"), "old")


def test_a_folder_outside_the_archive_that_it_puts_on_the_path_is_searched(archive, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "deep.py").write_text("OWNER = 'outside'")
    code = archive({"entry.py": f"import sys; sys.path.append({str(tmp_path)!r}); from deep import OWNER"})

    assert code.import_module("entry").OWNER == "outside"


def test_imports_run_once_and_act_on_their_own_archive(archive, host):
    code = archive({"helper.py": "SEEN = []", "entry.py": "import helper; helper.SEEN.append(1)"})

    building.import_all(["entry", "entry"], code)

    assert code.import_module("helper").SEEN == [1]


def test_errors_name_the_users_modules_and_lines(archive):
    code = archive({**project("old", "import kit.gone"), "broken.py": "\n1 / 0"})

    with pytest.raises(ConfigurationError, match=r"the module 'kit\.prat'.*'part'"):
        building.resolve("kit.prat:Thing", "model", code)
    with pytest.raises(ConfigurationError, match=r"the module 'helpre'.*'helper'"):
        building.resolve("helpre:Thing", "model", code)
    with pytest.raises(ModuleNotFoundError, match=r"^No module named 'kit\.gone'$"):
        objects.build("entry:run", {}, "model", code)
    with pytest.raises(ZeroDivisionError) as caught:
        code.import_module("broken")
    assert 'broken.py", line 2, in <module>\n    1 / 0' in building.as_typed(caught.value).traceback
