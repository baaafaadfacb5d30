"""Secrets go to Ray and not to the store, and a new one changes no key."""

import io
import os
import zipfile
from dataclasses import replace
from types import SimpleNamespace

import pytest

from airflow_provider_rayxla import RayPreprocessOperator, RayXLAEvaluateOperator, RayXLAPredictOperator
from airflow_provider_rayxla import RayXLATrainOperator as Train
from airflow_provider_rayxla.errors import ConfigurationError, UserCodeError
from airflow_provider_rayxla.hooks.secret_names import airflow_secrets, is_secret_name
from airflow_provider_rayxla.jobs.packaging.environment import Environment
from airflow_provider_rayxla.planning.runtime_env import alike, as_trained, in_environment, without_secrets
from airflow_provider_rayxla.protocol.codec import digest, from_json, to_json
from airflow_provider_rayxla.protocol.dataset import Preparation
from airflow_provider_rayxla.protocol.secrets import check_variables, without_untrained_variables
from airflow_provider_rayxla.protocol.task import TaskRef
from airflow_provider_rayxla.protocol.train import TrainSpec
from airflow_provider_rayxla.store.job_files import JobFiles
from tests.support.canaries import found_in_store
from tests.support.checkpoints import publish
from tests.support.data import points, write_files
from tests.support.planning import logged, plan_of, recording
from tests.support.preprocessing import Preprocessor
from tests.support.secrets import masker as masker

FROM_CODE = {"pip": ["-r ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/requirements.txt"]}
CODE = {"steps.py": "def same(frame):\n    return frame", "net.py": "class Net: ..."}


def index(token):
    return f"https://me:{token}@packages.example/simple"


def requirements(token, version=1):
    return f"--extra-index-url {index(token)}\nlib=={version}\n"


def with_tokens(token):
    variables = {"HF_TOKEN": token, "PIP_INDEX_URL": index(token), "LEVEL": "1"}
    return {
        "pip": "requirements.txt",
        "py_modules": [f"https://a.example/a.zip?token={token}"],
        "env_vars": variables,
    }


class Pipeline:
    """Tasks on a store in a folder. Preprocessing runs; the others are planned and submitted to nobody."""

    def __init__(self, folder):
        self.folder, self.root = folder, str(folder / "store")
        self.preprocessor = Preprocessor(SimpleNamespace(client=None), self.root, folder)
        write_files(folder, {"rows/a.csv": points(20).to_csv(index=False), ".git/HEAD": "", ".gitignore": "*.key"})

    def deploy(self, token, version=1):
        secret = {".env": token, "deploy.key": token, "requirements.txt": requirements(token, version)}
        write_files(self.folder / "code", CODE | secret)

    def preprocess(self, runtime_env):
        splits = {"train": 0.5, "test": 0.5}
        return self.preprocessor(source="rows/a.csv", transform="steps:same", splits=splits, runtime_env=runtime_env)

    def submit(self, kind, runtime_env, working_dir="code", **arguments):
        operator = recording(kind)(task_id="t", store=self.root, aws_conn_id=None, **arguments)
        plan = plan_of(operator, operator.read_environment(self.folder, working_dir, runtime_env))
        watch = operator.watch(TaskRef("d", "r", "t"), plan, None)
        sent, files = operator.submission(plan, watch), JobFiles(operator.open_store(), watch.job_id)
        code = zipfile.ZipFile(io.BytesIO(sent.archives[0].data))
        return SimpleNamespace(
            runtime_env=sent.request["runtime_env"], code=code, files=files, spec=files.spec(), log=logged(operator)
        )

    def train(self, runtime_env):
        dataset = self.preprocess(runtime_env)
        job = self.submit(Train, runtime_env, dataset=dataset, model="net:Net", device="cpu", global_batch_size=2)
        kept = {"runtime_env": job.spec.runtime_env, "code_uri": job.spec.code_uri}
        kept["contract"] = self.preprocessor.open(dataset).record.contract
        uri = f"{job.spec.params['run_uri']}/checkpoints/a.ckpt"
        job.checkpoint = publish(job.files.store, uri, recipe=from_json(TrainSpec, job.spec.params).recipe, **kept)
        return job

    def predict(self, trained, runtime_env, working_dir=None):
        arguments = {"checkpoint": trained.checkpoint, "source": "rows/a.csv", "device": "cpu"}
        return self.submit(RayXLAPredictOperator, runtime_env, working_dir, **arguments)

    def found(self, *tokens):
        secrets = [form for token in tokens for form in (token, index(token), requirements(token))]
        return found_in_store(self.preprocessor.storage, self.root, secrets)


@pytest.fixture
def pipeline(tmp_path):
    pipeline = Pipeline(tmp_path)
    pipeline.deploy("canary-old")
    return pipeline


def test_tokens_reach_ray_and_not_the_store_and_the_champion_outlives_them(pipeline):
    champion, today = pipeline.train(with_tokens("canary-old")), with_tokens("canary-new")
    pipeline.deploy("canary-new")

    dataset = pipeline.preprocess(today)
    evaluation = pipeline.submit(
        RayXLAEvaluateOperator, today, checkpoint=champion.checkpoint, dataset=dataset, device="cpu"
    )
    prediction, candidate = pipeline.predict(champion, today, "code"), pipeline.train(today)

    assert (dataset["cache"], evaluation.spec.params["request"]) == ("hit", None)
    assert candidate.spec.params["reuse_key"] == champion.spec.params["reuse_key"] is not None
    for job in (evaluation, prediction, candidate):
        assert job.runtime_env["pip"] == requirements("canary-new").splitlines()
        assert today["env_vars"].items() <= job.runtime_env["env_vars"].items()
        assert today["py_modules"][0] in job.runtime_env["py_modules"]
    assert pipeline.found("canary-old", "canary-new") == []
    assert all(text in candidate.log for text in (": .env, deploy.key.", ": requirements.txt.", ": HF_TOKEN."))


def test_what_rayignore_brings_back_is_stored(pipeline):
    write_files(pipeline.folder, {"code/.rayignore": "!.env"})

    job = pipeline.train({})

    assert ("canary-old", f"{job.spec.code_uri}!.env") in pipeline.found("canary-old")


@pytest.mark.parametrize("change", [{"LEVEL": "2"}, {"PIP_INDEX_URL": index("a") + "/other"}, {"OTHER_TOKEN": "a"}])
def test_what_is_no_secret_still_changes_the_key(pipeline, change):
    runtime_env = with_tokens("a")
    pipeline.preprocess(runtime_env)

    assert pipeline.preprocess({**runtime_env, "env_vars": runtime_env["env_vars"] | change})["cache"] == "miss"


def test_a_task_that_lacks_a_token_of_the_checkpoint_is_told_what_to_pass(pipeline):
    champion = pipeline.train({"pip": "requirements.txt", "env_vars": {"HF_TOKEN": "a"}})

    with pytest.raises(ConfigurationError, match=r'runtime_env=\{"pip": \["--extra-index-url https://\*\*\*@packages'):
        pipeline.predict(champion, {})
    with pytest.raises(ConfigurationError, match="ran with HF_TOKEN"):
        pipeline.predict(champion, {"pip": ["lib==1"]})


def test_a_placeholder_for_a_token_is_taken_from_the_checkpoint(pipeline):
    pipeline.deploy("${TOKEN}")

    job = pipeline.predict(pipeline.train({"pip": "requirements.txt"}), {})

    assert job.runtime_env["pip"] == requirements("${TOKEN}").splitlines()


def test_a_requirements_file_that_ray_reads_itself_goes_to_ray_alone(pipeline):
    champion = pipeline.train(FROM_CODE)
    pipeline.deploy("canary-new")

    assert champion.code.read("requirements.txt").decode() == requirements("canary-old")
    assert pipeline.preprocess(FROM_CODE)["cache"] == "hit"
    with pytest.raises(ConfigurationError, match=r"installed from requirements\.txt.*the working_dir that has it"):
        pipeline.predict(champion, {})
    code = pipeline.predict(champion, {}, "code").code
    assert (code.read("requirements.txt").decode(), "net.py" in code.namelist()) == (requirements("canary-new"), True)
    pipeline.deploy("canary-new", version=2)
    assert pipeline.preprocess(FROM_CODE)["cache"] == "miss"
    assert pipeline.found("canary-old", "canary-new") == []


def test_an_error_that_quotes_secrets_is_stored_without_them(pipeline, monkeypatch):
    runtime_env = {"env_vars": {"API_KEY": "canary/key\nline", "MAX_TOKENS": 128}}
    job = pipeline.submit(RayPreprocessOperator, runtime_env, source="rows/a.csv", transform="steps:same")
    for name, value in job.runtime_env["env_vars"].items():
        monkeypatch.setenv(name, value)

    job.files.write_error(UserCodeError("Row 128: 'canary/key\\nline' is refused", traceback=f"GET {index('canary')}"))

    assert str(job.files.error()) == "Row 128: '***' is refused\nGET https://***@packages.example/simple"


def environment(**runtime_env):
    return Environment(None, runtime_env, secrets=airflow_secrets())


def test_a_recipe_of_format_1_is_the_same_under_a_new_token_and_is_copied_without_the_old():
    variables = {"HF_TOKEN": "old", "ROWS": index("same"), "LEVEL": "1"}
    old = Preparation(
        runtime_env={"pip": [index("old")]}, variables={name: digest(value) for name, value in variables.items()}
    )
    today = environment(pip=[index("new")], env_vars={**variables, "HF_TOKEN": "new"})
    new = in_environment(Preparation(), today)

    assert as_trained(old, today) == without_secrets(old, today) == new
    assert without_secrets(old, environment()).variables["HF_TOKEN"] == "***"
    assert alike(replace(old, variables=old.variables | {"ROWS": new.variables["ROWS"]}), new)
    assert not alike(replace(new, variables=new.variables | {"LEVEL": digest("2")}), new)
    with pytest.raises(ConfigurationError, match="ran with HF_TOKEN, LEVEL in"):
        as_trained(old, environment(env_vars={"ROWS": index("same"), "LEVEL": "2"}))


def test_airflows_own_names_are_secret_even_where_it_shows_them(monkeypatch):
    monkeypatch.setenv("AIRFLOW__CORE__SENSITIVE_VAR_CONN_NAMES", "pepper, ")
    monkeypatch.setenv("AIRFLOW__CORE__HIDE_SENSITIVE_VAR_CONN_FIELDS", "False")
    names = ["HF_TOKEN", "db-password", "MY_PEPPER", "LEVEL"]

    assert list(filter(is_secret_name, names)) == names[:3]


def test_a_checkpoint_does_not_copy_the_checksum_of_a_secret_from_a_dataset_of_format_1(pipeline):
    variables = {"env_vars": {"HF_TOKEN": "canary-old"}}
    made = pipeline.preprocessor.open(pipeline.preprocess(variables))
    manifest = to_json(made.record)
    manifest["recipe"]["preparation"]["variables"] = {"HF_TOKEN": digest("canary-old")}
    uri = made.store.publish(made.store.uri("datasets"), "dataset", manifest)

    job = pipeline.submit(Train, {}, dataset=uri, model="net:Net", device="cpu", global_batch_size=2)

    assert from_json(TrainSpec, job.spec.params).recipe == made.record.recipe


SETTINGS = ["MAX_TOKENS", "TOKENIZER_NAME", "PAD_TOKEN", "EOS_TOKEN", "SECRET_SAUCE_LEVEL", "AWS_FEATURE_SET"]
SECRETS = ["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "DB_PASSWORD", "PGPASSWORD", "OPENAI_API_KEY"]


def variables(**values):
    return {"env_vars": values}


def checksums(**values):
    return in_environment(Preparation(), environment(env_vars=values)).variables


@pytest.mark.parametrize("name", [*SETTINGS, "TOKEN", "USE_API_KEY", "PASSWORD_COLUMN", "AWS_REGION", "HTTPS_PROXY"])
def test_a_name_that_only_looks_secret_counts(name):
    assert checksums(**{name: "128"}) != checksums(**{name: "256"})


@pytest.mark.parametrize("name", SECRETS)
def test_a_name_beyond_doubt_does_not_count(name):
    assert checksums(**{name: "the-old"}) == checksums(**{name: "the-new"})


def test_a_changed_max_tokens_is_a_miss_trains_again_and_is_refused_for_the_old_model(pipeline):
    champion = pipeline.train(variables(MAX_TOKENS=1024))
    dataset = pipeline.preprocess(variables(MAX_TOKENS=1024))

    def reuse_key(tokens):
        arguments = {"dataset": dataset, "model": "net:Net", "device": "cpu", "global_batch_size": 2}
        return pipeline.submit(Train, variables(MAX_TOKENS=tokens), **arguments).spec.params["reuse_key"]

    assert (dataset["cache"], pipeline.preprocess(variables(MAX_TOKENS=2048))["cache"]) == ("hit", "miss")
    assert champion.spec.params["reuse_key"] == reuse_key(1024) != reuse_key(2048)
    pipeline.predict(champion, variables(MAX_TOKENS=1024, AWS_REGION="eu-west-1"))
    with pytest.raises(ConfigurationError, match="ran with MAX_TOKENS"):
        pipeline.predict(champion, variables(MAX_TOKENS=2048))


@pytest.mark.parametrize("form", ["{}", "host=db password={}"])
def test_a_value_that_airflow_masks_may_rotate_under_any_name(pipeline, masker, form):
    masker.add_mask(["rotated-1", "rotated-2"])
    champion = pipeline.train(variables(LOGIN=form.format("rotated-1")))

    assert pipeline.preprocess(variables(LOGIN=form.format("rotated-2")))["cache"] == "hit"
    assert pipeline.preprocess(variables(LOGIN="host=other password=rotated-2"))["cache"] == "miss"
    pipeline.predict(champion, variables(LOGIN=form.format("rotated-2")))
    assert pipeline.found("rotated-1", "rotated-2", form.format("rotated-1")) == []


def test_a_setting_from_a_variable_counts_although_airflow_masks_it(masker):
    masker.add_mask(["bert-base", "gpt2-large"])
    assert checksums(TOKENIZER_NAME="bert-base") != checksums(TOKENIZER_NAME="gpt2-large")
    assert checksums(MODEL="bert-base") == checksums(MODEL="gpt2-large")

    operator = RayPreprocessOperator(task_id="t", source="a.csv")
    for name in ("bert-base", "gpt2-large"):
        context = {"var": {"value": {"tokenizer_name": name}}}
        operator.render_template(variables(MODEL="{{ var.value.tokenizer_name }}"), context)

    assert checksums(MODEL="bert-base") != checksums(MODEL="gpt2-large")


def test_no_fast_checksum_confirms_a_guess_of_a_secret_under_a_harmless_name(pipeline):
    job = pipeline.train(variables(PEPPER="sunshine1"))

    assert pipeline.found("sunshine1") == []
    # The key of a finished run is a fast checksum of this.
    assert "sunshine1" not in str(environment(env_vars={"PEPPER": "sunshine1"}).without_secrets)
    stored = job.spec.params["recipe"]["preparation"]["variables"]
    # From `openssl kdf`'s SCRYPT. A change here empties every cache.
    assert stored == {"PEPPER": "scrypt-09dc5fcb2728cdc8dcb2f2cb30e3e634"}


def test_a_service_checks_its_variables_without_airflow(monkeypatch):
    trained = checksums(MAX_TOKENS="1024", INDEX=index("old"), HF_TOKEN="the-old", AWS_REGION="eu-west-1")
    for name, value in {"MAX_TOKENS": "1024", "INDEX": index("new"), "HF_TOKEN": "the-new"}.items():
        monkeypatch.setenv(name, value)

    check_variables(trained)
    check_variables({"MAX_TOKENS": digest("1024"), "HF_TOKEN": digest("the-old")})
    check_variables({"MAX_TOKENS": "***"})
    monkeypatch.setenv("MAX_TOKENS", "2048")
    for recorded in (trained, {"MAX_TOKENS": digest("1024")}):
        with pytest.raises(ConfigurationError, match="MAX_TOKENS, which has another value"):
            check_variables(recorded)
    monkeypatch.delenv("MAX_TOKENS")
    with pytest.raises(ConfigurationError, match="MAX_TOKENS, which is unset"):
        check_variables({"MAX_TOKENS": "***"})
    monkeypatch.setenv("RAYXLA_SECRET_NAMES", "OTHER=MAX_TOKENS")
    check_variables(trained)


def test_a_model_of_format_2_takes_new_datasets_but_a_new_model_takes_no_rows_of_unknown_values():
    old = Preparation(variables={"MAX_TOKENS": "***", "MODE": digest("lower")})
    today = environment(env_vars={"MAX_TOKENS": "1024", "MODE": "lower"})
    new = in_environment(Preparation(), today)

    assert as_trained(old, today) == new
    assert (alike(old, new), alike(new, old)) == (True, False)
    assert not alike(old, Preparation(variables=checksums(MAX_TOKENS="1024", MODE="upper")))


def test_a_variable_that_was_added_since_training_is_kept_from_the_transform(monkeypatch):
    today = {"MODE": "a", "MAX_TOKENS": "256", "HF_TOKEN": "the-new", "AWS_REGION": "eu-west-1"}
    for name, value in today.items():
        monkeypatch.setenv(name, value)
    preparation = as_trained(Preparation(variables=checksums(MODE="a")), environment(env_vars=today))

    with without_untrained_variables(preparation.variables):
        assert [name for name in today if name not in os.environ] == ["MAX_TOKENS"]
    assert os.environ["MAX_TOKENS"] == "256"


@pytest.mark.parametrize(
    ("arguments", "place"),
    [
        ({"transform_kwargs": {"login": ["me", "k3y/of-the-hub"]}}, r"transform_kwargs\['login'\]\[1\]"),
        ({"transform_kwargs": {"tokenizer": {"url": "https://a.example/k3y%2Fof-the-hub/x"}}}, "transform_kwargs"),
        ({"transform_kwargs": "{'db': {'password': 'mlops'}}"}, r"transform_kwargs\['db'\]\['password'\]"),
        ({"source": "rows/k3y/of-the-hub/*.csv"}, "source holds"),
        ({"transform": "leaky:same"}, r"in leaky\.py"),
    ],
)
def test_a_secret_that_the_store_would_keep_is_refused_first(pipeline, masker, arguments, place):
    masker.add_mask(["k3y/of-the-hub", "mlops"])
    write_files(pipeline.folder, {"code/leaky.py": CODE["steps.py"] + "\nKEY = 'k3y/of-the-hub'"})

    with pytest.raises(ConfigurationError, match=place) as raised:
        pipeline.submit(RayPreprocessOperator, {}, **{"source": "rows/a.csv", "transform": "steps:same", **arguments})

    assert "of-the-hub" not in str(raised.value) and "env_vars" in str(raised.value)
    assert not [path for path in (pipeline.folder / "store").rglob("*") if path.is_file()]


def test_a_weak_password_that_is_also_a_name_refuses_nothing(pipeline, masker):
    masker.add_mask(["steps", "frame", "mlops", "lake-2030"])
    kwargs = {"team": "mlops", "lookup": "s3://lake-2030/mlops/a.csv"}
    runtime_env = {"py_modules": ["s3://lake-2030/mlops.zip"]}

    job = pipeline.submit(
        RayPreprocessOperator, runtime_env, source="rows/a.csv", transform="steps:same", transform_kwargs=kwargs
    )

    assert job.spec.params["request"]["recipe"]["preparation"]["transform"]["kwargs"] == kwargs
    assert job.spec.runtime_env == runtime_env


def test_a_known_secret_in_the_path_of_an_index_is_not_stored_and_may_rotate(pipeline, masker):
    masker.add_mask(["entitled-1", "entitled-2"])
    old, new = ({"pip": [f"-i https://packages.example/entitled-{number}/simple"]} for number in (1, 2))

    job = pipeline.train(old)

    assert job.runtime_env["pip"] == old["pip"] and pipeline.preprocess(new)["cache"] == "hit"
    assert pipeline.found("entitled-1", "entitled-2") == []


def test_a_short_secret_is_hidden_in_an_error_where_it_is_a_word(pipeline, monkeypatch):
    job = pipeline.submit(RayPreprocessOperator, variables(DB_PASSWORD="pw1"), source="rows/a.csv")
    for name, value in job.runtime_env["env_vars"].items():
        monkeypatch.setenv(name, value)

    job.files.write_error(UserCodeError("'pw1' is refused for column pw12"))

    assert str(job.files.error()) == "'***' is refused for column pw12"
