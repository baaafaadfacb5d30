"""A trained model proves on loading that it still gives its answers, in an evaluation, a batch job and a service."""

import pandas as pd
import pytest

from airflow_provider_rayxla import open_checkpoint
from airflow_provider_rayxla.errors import ChangedModelError, ConfigurationError, DataError
from tests.support.data import points, write_files
from tests.support.datasets import make_dataset
from tests.support.loop import Loop
from tests.support.ranks import RankError, set_variable
from tests.support.training import assert_identical, weights

MODEL = """
import os, time, lightning, numpy as np, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1))
        self.register_buffer("noise", torch.randn(2), persistent=False)
        self.scale, self.seen = float(os.environ.get("MODEL_SCALE") or 1), []
    def forward(self, x):
        return self.layers(x + self.noise)[:, 0] * self.scale
    def answer(self, batch):
        return self(torch.stack([batch["a"], batch["b"]], 1).to(self.dtype))
    def training_step(self, batch):
        return (self.answer(batch) - batch["c"].float()).square().mean()
    def validation_step(self, batch):
        self.seen.append(1)
        self.log("loss", self.training_step(batch))
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)
"""
PREDICTS = "    def predict_step(self, batch):\n        return {}\n"
PLAIN = PREDICTS.format("self.answer(batch)")
ROWS = points(48)[["a", "b", "c"]].astype("float32")


@pytest.fixture
def loop(groups, tmp_path):
    loop = Loop(groups, tmp_path)
    loop.dataset = make_dataset(loop.root, train=ROWS, test=ROWS).uri
    return loop


def train(loop, more=PLAIN, shape="cpu-1-worker", trainer=(), **options):
    code = write_files(loop.folder / "code", {"proved.py": MODEL + more})
    given = {"dataset_uri": loop.dataset, "global_batch_size": 16, "trainer_kwargs": {"max_epochs": 2, **dict(trainer)}}
    return loop.train(code, "proved:Model", shape, **given, **options)


@pytest.fixture
def scale(groups, monkeypatch):
    """Sets the variable that the model reads, here and on the workers."""
    ranks = groups("cpu-1-worker")[1]

    def set_to(value):
        # In this order, the workers' parent process cannot inherit it.
        ranks.run(set_variable, "MODEL_SCALE", value)
        monkeypatch.setenv("MODEL_SCALE", value)

    yield set_to
    ranks.run(set_variable, "MODEL_SCALE", None)


def test_a_model_that_now_answers_otherwise_is_refused_everywhere_with_the_variable_named(loop, scale):
    scale("2")
    trained = train(loop)
    checkpoint, data = open_checkpoint(trained), {"dataset": loop.dataset}
    before = checkpoint.predictor().predict(ROWS)["prediction"]
    assert loop.predict(trained, **data)["prediction"][:48].tolist() == pytest.approx(before.tolist(), abs=1e-6)
    scale("2.01")

    words = (
        r"proved:Model no longer answers as in its training: .* was .*the variable MODEL_SCALE \(has another value\)"
    )
    for load in (checkpoint.predictor, checkpoint.load_model):
        with pytest.raises(ChangedModelError, match=words):
            load()
    for task in (loop.evaluate, loop.predict):
        with pytest.raises(RankError, match=words):
            task(trained, **data)
    assert loop.evaluate(trained, **data, allow_changed_model=True)["rows"] == 48
    allowed = checkpoint.predictor(allow_changed_model=True).predict(ROWS)["prediction"]
    assert allowed.tolist() == pytest.approx((before * 1.005).tolist(), abs=1e-5)


def test_a_model_without_a_predict_step_is_proved_by_its_forward(loop, scale):
    trained = train(loop, more="")
    assert loop.evaluate(trained, dataset=loop.dataset)["rows"] == 48
    scale("3")

    with pytest.raises(RankError, match=r"output\['forward'\] was"):
        loop.evaluate(trained, dataset=loop.dataset)


def test_state_that_training_set_and_did_not_save_is_refused(loop):
    trained = train(
        loop, PREDICTS.format("self.answer(batch)") + "    def on_train_start(self):\n        self.scale = 5.0\n"
    )

    with pytest.raises(ChangedModelError, match="belongs in a buffer"):
        open_checkpoint(trained).predictor()


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ("ddp-2-workers", {"trainer": {"precision": "bf16-mixed"}}),
        ("fsdp-4-devices", {"checkpoint_format": "sharded"}),
        ("cpu-fsdp-2-workers", {}),
        ("cpu-1-worker", {"trainer": {"precision": "bf16-true"}}),
        ("cpu-1-worker", {"trainer": {"precision": "64-true"}}),
        (
            "cpu-1-worker",
            {"trainer": {"callbacks": [{"class_path": "EMAWeightAveraging", "init_args": {"decay": 0.9}}]}},
        ),
    ],
    ids=str,
)
def test_the_proof_holds_on_another_device_and_in_another_precision(loop, monkeypatch, shape, options):
    trained = train(loop, shape=shape, **options)

    assert len(open_checkpoint(trained).predictor().predict(ROWS)) == 48
    assert loop.evaluate(trained, "ddp-2-workers", dataset=loop.dataset)["rows"] == 48
    monkeypatch.setenv("MODEL_SCALE", "1.2")
    with pytest.raises(ChangedModelError, match=r"MODEL_SCALE \(was unset\)"):
        open_checkpoint(trained).predictor()


@pytest.mark.parametrize(
    "noise",
    [
        "torch.randn_like(batch['a']) / 50",
        "torch.nn.functional.dropout(torch.ones_like(batch['a']), 0.5) / 50",
        "torch.tensor(np.random.default_rng().normal(size=len(batch['a']))) / 50",
    ],
)
def test_a_model_that_samples_loads_and_is_refused_once_it_has_changed(loop, monkeypatch, noise):
    stamps = "'at': [time.time()] * len(batch['a']), 'by': [os.getpid()] * len(batch['a'])"
    checkpoint = open_checkpoint(train(loop, PREDICTS.format(f"{{'y': self.answer(batch) + {noise}, {stamps}}}")))

    for _ in range(3):
        assert list(checkpoint.predictor().predict(ROWS)) == ["y", "at", "by"]
    monkeypatch.setenv("MODEL_SCALE", "4")
    with pytest.raises(ChangedModelError, match="'y'"):
        checkpoint.predictor()


ORDINARY = {
    "a gather": "    def predict_step(self, batch):\n        return self.all_gather(self.answer(batch)).flatten()\n",
    "a generator and nested outputs": """
    def setup(self, stage):
        self.own, self.outputs = torch.Generator().manual_seed(3), {"all": []}
    def answer(self, batch):
        return self(torch.stack([batch["a"], batch["b"] + torch.rand(1, generator=self.own) / 99], 1))
    def predict_step(self, batch):
        self.outputs["all"].append(self.answer(batch))
        return self.outputs["all"][-1] * len(self.outputs["all"])
""",
    "an index that hooks build": """
    def on_predict_start(self):
        self.index = self.layers[0].weight.sum()
    on_train_epoch_end = on_predict_start
    def predict_step(self, batch):
        return self.answer(batch) * self.index
""",
    "a setting by stage": """
    squashes = False
    def setup(self, stage):
        self.squashes = stage == "predict"
    def predict_step(self, batch):
        return self.answer(batch).sigmoid() if self.squashes else self.answer(batch)
""",
    "other weights on loading": PLAIN
    + "    def on_load_checkpoint(self, checkpoint):\n        checkpoint['state_dict']['layers.2.bias'] += 1\n",
}


@pytest.mark.parametrize("case", ORDINARY)
def test_recording_changes_no_weight_and_refuses_no_ordinary_model(loop, case):
    trained = train(loop, ORDINARY[case], "cpu-2-workers")
    unrecorded = train(
        loop, ORDINARY[case] + "    def predict_step(self, batch):\n        raise ValueError\n", "cpu-2-workers"
    )

    assert [open_checkpoint(one).record.has_proof for one in (trained, unrecorded)] == [True, False]
    assert_identical(weights(trained), weights(unrecorded))
    assert len(open_checkpoint(trained).predictor(batch_size=48).predict(ROWS)) == 48
    assert open_checkpoint(trained).load_model() and loop.evaluate(trained, dataset=loop.dataset)["rows"] == 48


@pytest.mark.parametrize(
    ("layers", "has_proof"),
    [("torch.nn.LazyLinear(1)", True), ("torch.jit.script(torch.nn.Linear(2, 1))", False)],
)
def test_lazy_and_scripted_layers_train(loop, layers, has_proof):
    code = write_files(
        loop.folder / "code",
        {
            "train.py": f"""{MODEL}
model, rows = Model(), dict(a=torch.ones(2), b=torch.ones(2), c=torch.ones(2))
model.layers = {layers}
lightning.Trainer(max_epochs=1).fit(model, torch.utils.data.DataLoader([rows], batch_size=None))
"""
        },
    )

    assert open_checkpoint(loop.train(code, ["train.py"])).record.has_proof == has_proof


SCRIPT = """
import sys, lightning, pandas as pd, torch
from torch.utils.data import DataLoader, TensorDataset, random_split
ROWS = pd.read_csv(sys.argv[1])
class Data(lightning.LightningDataModule):
    def setup(self, stage):
        ROWS["y"] /= 2
        rows = ROWS
        codes = {name: code for code, name in enumerate(rows.shop[rows.part == "train"].unique())}
        of = lambda part: TensorDataset(torch.tensor(part.shop.map(codes).values), torch.tensor(part.y.values).float())
        self.train, _ = random_split(of(rows[rows.part == "train"]), [0.9, 0.1])
        self.test = of(rows[rows.part == "test"])
    def train_dataloader(self):
        return DataLoader(self.train, 8, shuffle=True)
    def test_dataloader(self):
        return DataLoader(self.test, 8)
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.means = torch.nn.Embedding(5, 1)
    def training_step(self, batch):
        return (self.means(batch[0])[:, 0] - batch[1]).square().mean()
    def test_step(self, batch):
        self.log("loss", self.training_step(batch))
    def predict_step(self, batch):
        return self.means(batch[0])[:, 0]
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)
data, model = Data(), Model()
if sys.argv[2] == "loader":
    data.setup("fit")
    model.test_dataloader = data.test_dataloader
lightning.Trainer(max_epochs=3).fit(model, data.train_dataloader() if sys.argv[2] == "loader" else data)
"""


@pytest.mark.parametrize(("given", "shape"), [("datamodule", "cpu-2-workers"), ("loader", "cpu-1-worker")])
def test_a_script_whose_training_rows_have_changed_is_refused_and_new_test_rows_are_scored(loop, given, shape):
    shops = pd.DataFrame(
        {"shop": list("abcde") * 12, "y": [1.0, 2, 3, 4, 5] * 12, "part": ["train"] * 50 + ["test"] * 10}
    )
    shops.to_csv(file := loop.folder / "shops.csv")
    trained = loop.train(write_files(loop.folder / "code", {"train.py": SCRIPT}), ["train.py", file, given], shape)
    first, means = loop.evaluate(trained), weights(trained)["means.weight"][:, 0].numpy()
    assert first["metrics"]["loss"] == pytest.approx(((means - shops.y[:5] / 2) ** 2).mean(), rel=1e-4)

    pd.concat([shops, shops[50:]]).to_csv(file)
    more = loop.evaluate(trained)
    assert (first["rows"], more["rows"], more["metrics"]) == (10, 20, pytest.approx(first["metrics"]))

    for changed, words in ((shops[::-1], "rows that were compared differ"), (shops[10:], "had 45 training rows")):
        changed.to_csv(file)
        with pytest.raises(RankError, match=f"ChangedModelError: train.py .* changed since training: .*{words}"):
            loop.evaluate(trained)
        with pytest.raises(ChangedModelError, match=words):
            open_checkpoint(trained).predictor()


def script(loop, text=SCRIPT):
    rows = pd.DataFrame({"shop": list("abcde") * 30, "y": range(150), "part": ["train"] * 50 + ["test"] * 100})
    rows.to_csv(file := loop.folder / "shops.csv")
    return loop.train(write_files(loop.folder / "code", {"train.py": text}), ["train.py", file, "datamodule"])


def test_a_scripts_baseline_runs_its_own_script(loop):
    old, new = script(loop), script(loop, SCRIPT.replace(".square()", ".abs()"))

    both, alone = loop.evaluate(new, baseline=old), [loop.evaluate(one) for one in (new, old)]

    assert [both["metrics"], both["baseline_metrics"]] == [one["metrics"] for one in alone]
    assert [both["intervals"], both["baseline_intervals"]] == [one["intervals"] for one in alone]
    assert both["metrics"]["loss"] ** 2 <= 2 * both["baseline_metrics"]["loss"]
    assert both["difference_intervals"]["loss"][1] < 0


@pytest.mark.parametrize(("shop", "cause"), [("a", "cannot become tensors: 'shop'"), (0, "KeyError: 0")])
def test_a_scripts_model_that_cannot_take_columns_is_told_of_predictor_classes(loop, shop, cause):
    trained, rows = script(loop), pd.DataFrame({"shop": [shop] * 4, "y": 1.0})
    data, words = make_dataset(loop.root, test=rows).uri, f'{cause}.*predictor="module:Class"'

    for use in (loop.evaluate, loop.predict):
        with pytest.raises((RankError, DataError), match=words):
            use(trained, dataset=data)
    with pytest.raises((ConfigurationError, DataError), match=words):
        open_checkpoint(trained).predictor().predict(rows)
