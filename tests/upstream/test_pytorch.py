import torch

from airflow_provider_rayxla.upstream import pytorch


def test_a_parameter_keeps_its_identity_hooks_and_attributes_when_its_content_is_replaced():
    parameter = torch.nn.Parameter(torch.ones(2))
    parameter.rate, view = 0.2, parameter[:1]
    parameter.register_hook(lambda gradient: gradient * 3)

    pytorch.replace_content(parameter, torch.zeros(2, dtype=torch.float64))
    parameter.sum().backward()

    assert (type(parameter), parameter.rate, parameter.dtype) == (torch.nn.Parameter, 0.2, torch.float64)
    assert (parameter.grad.tolist(), view.tolist()) == ([3, 3], [1])
