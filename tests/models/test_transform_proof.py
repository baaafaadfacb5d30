"""A model's transform proves that it still makes of raw rows what the model was trained on."""

import sys
from itertools import chain, cycle

import pandas as pd
import pytest

from airflow_provider_rayxla.errors import ChangedModelError
from airflow_provider_rayxla.usercode import replay

pytestmark = pytest.mark.directory_store
ROWS = pd.DataFrame({"a": range(40), "b": [0.5, 1.5] * 20})


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a release of the package `units`."""
    site = tmp_path / "site-packages"
    site.mkdir()
    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def release(version, factor):
        for old in site.glob("*.dist-info"):
            old.rename(site / f"units-{version}.dist-info")
        (about := site / f"units-{version}.dist-info").mkdir(exist_ok=True)
        (about / "METADATA").write_text(f"Name: units\nVersion: {version}\n")
        (about / "RECORD").write_text("units.py,,\n")
        (site / "units.py").write_text(f"FACTOR = {factor}\n")
        sys.modules.pop("units", None)

    yield release
    sys.modules.pop("units", None)


def test_a_transform_that_an_upgrade_has_changed_is_refused_with_the_package_named(models, raw, install):
    install("1.0", 2)
    source = raw("rows.csv", ROWS)
    checkpoint = models.train(
        source, "{'x': f.a * __import__('units').FACTOR}", splits={"train": 0.5, "val": 0.5}, imports=["units"]
    )
    install("1.1", 2)
    assert checkpoint.predictor().predict({"a": 3, "b": 0})["prediction"].tolist() == [6]
    install("2.0", 3)

    words = r"transform t:transform no longer answers .* x was .* units \(1\.0, now 2\.0\)"
    with pytest.raises(ChangedModelError, match=words):
        checkpoint.predictor()
    with pytest.raises(Exception, match=words):
        models.batch(checkpoint, source=source)
    today = models.preprocess(source=raw("more.csv", ROWS), **models.arguments)
    with pytest.raises(Exception, match=words):
        models.evaluated_rows(checkpoint, today, "val")
    assert models.batch(checkpoint, source=source, allow_changed_model=True)["prediction"][1] == 3
    with pytest.raises(Exception, match=words):
        models.batch(checkpoint, source=source)


@pytest.mark.parametrize(
    "transform",
    [
        "{'x': f.a + np.random.normal(size=len(f))}",
        "{'x': f.a * (np.random.default_rng().random(len(f)) > 0.02)}",
        "{'x': f.a.astype(float) + (np.random.default_rng().random(len(f)) < 0.02)}",
        "f.sample(frac=0.9).rename(columns={'a': 'x'})",
    ],
)
def test_a_transform_with_random_augmentation_is_not_refused(models, raw, transform):
    checkpoint = models.train(raw("rows.csv", ROWS), transform)

    assert checkpoint.record.contract.proof_uri
    for _ in range(5):
        assert len(checkpoint.predictor().predict(ROWS)) > 30


def test_rare_randomness_that_happened_to_repeat_itself_is_not_taken_for_a_change():
    def giving(*calls):
        answers = chain(calls, cycle([[1, 2, 3], [1, 0, 3]]))
        return lambda: next(answers)

    proof = replay.record(giving([0, 2, 3], [0, 2, 3]))

    replay.verify(proof, giving([1, 2, 3], [1, 2, 3]), "It", None)
    with pytest.raises(ChangedModelError, match="was 0, and is now 1"):
        replay.verify(proof, lambda: [1, 2, 3], "It", None)
