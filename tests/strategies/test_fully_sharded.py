"""Which layers PyTorch's FSDP gathers together. It trains in tests/cluster/train."""

import torch
from torch import nn

from airflow_provider_rayxla.strategies.native.fully_sharded import units


def language_model(*, tied):
    with torch.device("meta"):
        blocks = nn.ModuleList(nn.TransformerEncoderLayer(512, 8) for _ in range(2))
        model = nn.ModuleDict({"words": nn.Embedding(200_000, 512), "blocks": blocks, "head": nn.Linear(512, 200_000)})
    if tied:
        model["head"].weight = model["words"].weight
    return model


def test_blocks_and_large_layers_are_units_but_a_tie_is_never_cut():
    assert list(units(language_model(tied=False))) == ["words", "blocks.0", "blocks.1", "head"]
    assert list(units(language_model(tied=True))) == ["blocks.0", "blocks.1"]


def test_attention_keeps_the_layer_that_it_never_calls():
    with torch.device("meta"):
        model = nn.Sequential(nn.MultiheadAttention(12_000, 1))

    assert list(units(model)) == ["0"]
