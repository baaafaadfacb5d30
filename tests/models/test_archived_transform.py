"""A prediction job's `working_dir` is the model's. The transform must still run as it did in preprocessing."""

import pytest

from tests.support.data import write_files

FACTORS = {
    "an import": "from factors import Factor\ndef factor():\n    return Factor.value",
    "a pickle": "import pickle\ndef factor():\n    return pickle.loads(b'cfactors\\nFactor\\n.').value",
    "a relative path": "import pickle\ndef factor():\n    return int(open('factor.txt').read())",
}


def project(factor, way):
    return {
        "scaling_steps.py": FACTORS[way] + "\ndef scale(frame):\n    return {'x': frame.a * factor()}\n",
        "factors.py": f"class Factor:\n    value = {factor}\n",
        "factor.txt": str(factor),
    }


@pytest.mark.parametrize("way", FACTORS)
def test_the_transform_gets_its_own_files_beside_a_working_dir_with_newer_ones(models, raw, tmp_path, monkeypatch, way):
    from tests.support import predicting, preprocessing  # These import Airflow, which must wait for the guards.

    source = raw("train.csv", b"a\n1\n")
    write_files(tmp_path / "code", project(10, way))
    dataset = models.preprocess.open(models.preprocess(source=source, transform="scaling_steps:scale"))
    given = {"recipe": dataset.record.recipe, "contract": dataset.record.contract, "dataset_uri": dataset.uri}
    trained = models.train(source, files=project(20, way), record=given)
    newer = trained.record.code_uri
    assert newer != dataset.record.recipe.preparation.transform.code_uri
    monkeypatch.setattr(predicting, "job_code", lambda store, _: preprocessing.job_code(store, newer))

    predictions = models.batch(trained, source=raw("new.csv", b"a\n2\n3\n"))

    assert predictions.prediction.tolist() == [20, 30]
