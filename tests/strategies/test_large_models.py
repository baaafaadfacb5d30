"""A model that is built within a budget of memory has the weights, and leaves the generator, as if it were not."""

import copy

import lightning
import pytest
import torch
from lightning.pytorch.demos.boring_classes import BoringModel
from torch import nn

from airflow_provider_rayxla.errors import ConfigurationError
from airflow_provider_rayxla.strategies import large_models

SIZE = 730


def stack():
    return nn.Sequential(*(nn.Linear(SIZE, SIZE) for _ in range(4)))


def initialized(initialize):
    def build():
        model = stack()
        with torch.no_grad():
            for layer in model:
                initialize(layer.weight)
        return model

    return build


def computed_from_each_other():
    model = stack()
    with torch.no_grad():
        model[3].weight.copy_(model[0].weight.T * 2)
        model[0].weight.zero_()
    return model


def with_a_teacher_in_a_list():
    model = stack()
    model.teacher = [stack()]
    return model


BUILDS = {
    "plain": stack,
    "through data": initialized(lambda weight: weight.data.normal_(0, 0.02)),
    "truncated": initialized(nn.init.trunc_normal_),
    "orthogonal": initialized(nn.init.orthogonal_),
    "one row": initialized(lambda weight: weight[3].fill_(0)),
    "own generator": initialized(lambda weight: weight.uniform_(generator=torch.Generator().manual_seed(1))),
    "through numpy": initialized(lambda weight: weight.detach().numpy().__setitem__(0, 1)),
    "from numpy": initialized(lambda weight: weight.copy_(torch.from_numpy(torch.rand(SIZE, SIZE).numpy().copy()))),
    "copies": lambda: nn.Sequential(*(copy.deepcopy(one) for one in [stack()] * 2)),
    "converted": lambda: stack().to(torch.bfloat16),
    "expressions": lambda: nn.ParameterList(torch.randn(SIZE, SIZE) * 0.1 for _ in range(4)).requires_grad_(False),
    "from each other": computed_from_each_other,
    "teacher": with_a_teacher_in_a_list,
}


@pytest.mark.parametrize("name", BUILDS)
def test_the_weights_are_those_of_a_plain_build(monkeypatch, name):
    monkeypatch.setattr(large_models, "_BUDGET_BYTES", 1)
    torch.manual_seed(0)
    expected, drawn = BUILDS[name](), torch.rand(1)
    torch.manual_seed(0)

    builder = large_models.ModelBuilder(saves_memory=True)
    with builder.building():
        model = BUILDS[name]()
    waiting = builder.finish(model)

    found = [waiting[one]() if one.is_meta else one for one in model.parameters()]
    torch.testing.assert_close(found, list(expected.parameters()), atol=0, rtol=0)
    assert torch.rand(1) == drawn
    assert len(waiting) >= 2 or name in ("orthogonal", "through numpy", "from numpy")
    for ours, theirs in zip(getattr(model, "teacher", []), getattr(expected, "teacher", []), strict=True):
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("saves_memory", [False, True])
def test_a_model_from_the_meta_device_gets_the_weights_of_a_plain_build(monkeypatch, saves_memory):
    monkeypatch.setattr(large_models, "_BUDGET_BYTES", 1)
    torch.manual_seed(0)
    expected = stack()
    with torch.device("meta"):
        model = stack()
    torch.manual_seed(0)

    builder = large_models.ModelBuilder(saves_memory=saves_memory)
    builder.fill(model)
    builder.check()
    waiting = builder.finish(model)

    found = [waiting[one]() if one.is_meta else one for one in model.parameters()]
    torch.testing.assert_close(found, list(expected.parameters()), atol=0, rtol=0)
    assert bool(waiting) == saves_memory


def test_a_tensor_that_nothing_initializes_is_named_unless_a_checkpoint_has_it():
    with torch.device("meta"):
        model = nn.ParameterDict({"scale": torch.ones(2)})
    builder = large_models.ModelBuilder()
    builder.fill(model)

    with pytest.raises(ConfigurationError, match="scale were built on the meta device"):
        builder.check()
    builder.loaded({"scale"})
    builder.check()


def test_a_plain_trainer_takes_a_model_from_the_meta_device():
    run = lightning.Trainer(accelerator="cpu", max_steps=2, barebones=True)
    large_models.accept_meta_models(run.strategy)
    with torch.device("meta"):
        model = BoringModel()

    run.fit(model)

    assert run.global_step == 2
    assert all(one.isfinite().all() for one in model.parameters())
