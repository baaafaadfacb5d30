"""The strategies against stock Lightning in one eager process, on the same global batches."""

import pytest
import torch

from tests.strategies import modules, scenarios
from tests.support.ranks import RankError

MAIN = ["ddp-2-workers", "fsdp-4-devices"]
OTHERS = ["ddp-1-worker", "ddp-4-devices", "ddp-2-workers-of-2", "fsdp-2-workers-of-2"]
FEATURES = {
    "adamw": (modules.Plain, {}),
    "sgd": (modules.Sgd, {}),
    "accumulation": (modules.Sgd, {"accumulate_grad_batches": 3}),
    "clipping by norm": (modules.Sgd, {"gradient_clip_val": 0.05}),
    "clipping by value": (modules.Sgd, {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}),
    "scheduler": (modules.Scheduled, {}),
    "manual optimization": (modules.TwoOptimizers, {}),
    "frozen and unused": (modules.FrozenAndUnused, {}),
    "tied weights": (modules.Tied, {}),
    "parameters listed before the move": (modules.ListsItsParameters, {}),
    "configure_model": (modules.ConfiguredLate, {}),
    "all_gather": (modules.Contrastive, {}),
}


def assert_all_close(results, expected, tolerance=1e-5):
    for result in results:
        torch.testing.assert_close(result, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("shape", MAIN)
def test_weights_equal_the_eager_reference(groups, shape, feature):
    strategy, ranks = groups(shape)
    module, options = FEATURES[feature]

    results = ranks.run(scenarios.fit, strategy, module, **options)

    assert_all_close(results, scenarios.fit(None, module, **options))
    assert not torch.allclose(results[0]["head.weight"], scenarios.build(None, module).head.weight, atol=1e-3)


@pytest.mark.parametrize("shape", OTHERS)
def test_every_layout_of_workers_and_devices_gives_the_same_weights(groups, shape):
    strategy, ranks = groups(shape)
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.2}

    assert_all_close(
        ranks.run(scenarios.fit, strategy, modules.Tied, **options), scenarios.fit(None, modules.Tied, **options)
    )


@pytest.mark.parametrize(
    ("shape", "precision"),
    [
        ("ddp-2-workers", "bf16-mixed"),
        ("fsdp-4-devices", "bf16-true"),
        pytest.param("ddp-2-workers", "bf16-true", marks=pytest.mark.long),
        pytest.param("fsdp-4-devices", "bf16-mixed", marks=pytest.mark.long),
    ],
)
def test_bf16_stays_within_two_hundredths_and_really_multiplies_in_bf16(groups, shape, precision):
    strategy, ranks = groups(shape)

    results = ranks.run(scenarios.fit, strategy, modules.Sgd, precision=precision)

    assert_all_close(results, scenarios.fit(None, modules.Sgd, precision=precision), tolerance=0.02)
    assert ranks.run(scenarios.matrix_products, strategy, precision)[0] == {"bf16"}
    assert ranks.run(scenarios.matrix_products, strategy, "32-true")[0] == {"f32"}


@pytest.mark.parametrize("shape", MAIN)
def test_batch_norm_behaves_as_under_pytorchs_ddp(groups, shape):
    strategy, ranks = groups(shape)

    assert_all_close(ranks.run(scenarios.fit, strategy, modules.Normalized), scenarios.batch_norm_of_ddp(ranks.world))


@pytest.mark.parametrize("shape", MAIN)
def test_metrics_and_predictions_equal_the_eager_reference(groups, shape):
    strategy, ranks = groups(shape)
    expected = scenarios.measure(None)

    results = ranks.run(scenarios.measure, strategy)

    for rank, result in enumerate(results):
        # Without sync_dist, a value stays the rank's own.
        own_loss = expected["last_losses"][rank :: ranks.world].mean().item()
        assert result["fit"] == pytest.approx({**expected["fit"], "rank": rank, "own": own_loss}, abs=1e-5)
        for stage in ("validate", "test"):
            assert result[stage] == pytest.approx({**expected[stage], "rank": rank}, abs=1e-5)
        assert_all_close([result["predict"]], expected["predict"][rank :: ranks.world])


@pytest.mark.parametrize("shape", MAIN)
def test_early_stopping_ends_at_the_same_epoch(groups, shape):
    strategy, ranks = groups(shape)
    expected = scenarios.stop_early(None)

    assert 1 < expected < 20
    assert ranks.run(scenarios.stop_early, strategy) == [expected] * ranks.world


@pytest.mark.parametrize("shape", MAIN)
def test_a_saved_checkpoint_resumes_here_on_other_devices_and_in_stock_lightning(groups, shape, tmp_path):
    strategy, ranks = groups(shape)
    path, expected = tmp_path / "model.ckpt", scenarios.fit(None, modules.Scheduled)

    assert_all_close(ranks.run(scenarios.save_and_resume, strategy, path), expected)

    assert_all_close(groups("fsdp-2-workers-of-2")[1].run(scenarios.resume, "fsdp", path), expected)
    assert_all_close([scenarios.resume(None, path)], expected)
    saved = torch.load(path, weights_only=True)["state_dict"]
    assert list(saved) == list(expected)
    assert {tensor.device.type for tensor in saved.values()} == {"cpu"}


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_gradients_of_10_and_minus_8_clipped_at_1_give_1(groups, algorithm):
    _, ranks = groups("ddp-2-workers")

    assert ranks.run(scenarios.clip_opposite_gradients, algorithm) == pytest.approx([1, 1], abs=1e-5)


def test_workers_seeded_alike_draw_different_masks_in_every_step(groups):
    first, second = groups("ddp-2-workers")[1].run(scenarios.dropout_masks, "ddp")

    assert len({tuple(mask) for mask in [*first, *second]}) == 8


def test_under_fsdp_a_device_holds_a_quarter_also_after_a_resume(groups, tmp_path):
    (shares,) = groups("fsdp-4-devices")[1].run(scenarios.shares_per_device, tmp_path / "model.ckpt")

    assert len(shares) == 3 * 8
    assert shares == pytest.approx(dict.fromkeys(shares, 0.25), abs=0.01)


@pytest.mark.parametrize("shape", MAIN)
def test_nothing_is_compiled_after_the_second_epoch(groups, shape, tmp_path):
    strategy, ranks = groups(shape)

    for counts, diagnostics in ranks.run(scenarios.compilations_by_epoch, strategy, tmp_path):
        assert counts[0] < counts[2] == counts[-1], counts
        assert diagnostics["compile_seconds"] > 0
        assert diagnostics["warning"] is None


def test_a_changing_batch_shape_is_named_in_one_warning(groups):
    class Keyed(modules.Plain):
        def training_step(self, batch):
            return self.loss((batch["tokens"].mean(1), batch["label"]))

    def growing(rank):
        return scenarios.loader([{"tokens": torch.ones(8, n, 8), "label": torch.ones(8)} for n in range(2, 18)])

    ((_, warnings, diagnostics),) = groups("ddp-1-worker")[1].run(scenarios.fit_on, growing, Keyed)

    assert [text for text in warnings if "compile" in text] == [diagnostics["warning"]]
    assert "The shape of batch['tokens'] changes" in diagnostics["warning"]


def test_operations_that_fell_back_to_the_cpu_are_recorded(groups):
    class Unique(modules.Plain):
        def training_step(self, batch):
            return self.loss(batch) * len(batch[1].unique())

    ((_, _, diagnostics),) = groups("ddp-1-worker")[1].run(
        scenarios.fit_on, lambda _: scenarios.loader([scenarios.batch()]), Unique
    )

    assert diagnostics["cpu_fallbacks"] == {"aten::_unique2": 1}


def failures(ranks, *arguments, **options):
    with pytest.raises(RankError) as caught:
        ranks.run(*arguments, **options)
    errors = caught.value.errors
    assert len(errors) == ranks.world, caught.value
    return f"{errors[0]['type']}: {errors[0]['text']}"


def test_a_run_whose_all_reduce_fails_stops_before_its_first_step(groups):
    error = failures(groups("ddp-2-workers")[1], scenarios.fit_without_exchange)

    assert error.startswith("ReplicaError: The all-reduce of gradients failed")
    assert "should sum to 3, but gave rank 0: 1.0; rank 1: 2.0" in error


def test_loaders_of_unequal_length_are_refused(groups):
    error = failures(
        groups("ddp-2-workers")[1], scenarios.fit_on, lambda rank: scenarios.loader([scenarios.batch()] * (3 + rank))
    )

    assert "the number of their training batches: rank 0: 3; rank 1: 4" in error


def test_loaders_without_a_length_end_together(groups):
    results = groups("ddp-2-workers")[1].run(
        scenarios.fit_on, lambda rank: scenarios.loader(scenarios.Stream(5 - 2 * rank))
    )

    assert [steps for steps, _, _ in results] == [3, 3]
    assert any("rank 1 ended after 3 batches" in text for text in results[0][1])


def test_a_rank_that_leaves_the_epoch_early_gives_an_error_and_no_hang(groups):
    class Skipping(modules.Plain):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if (self.global_rank, batch_idx) == (1, 2) else None

    error = failures(groups("ddp-2-workers")[1], scenarios.fit, "ddp", Skipping)

    assert error.startswith("ReplicaError: The workers are out of step: rank 0: averaging the gradients of epoch 0,")


@pytest.mark.parametrize(
    ("hook", "steps"),
    [("on_train_start", 0), ("on_train_epoch_start", 0), ("on_train_batch_end", 1), ("on_validation_end", 2)],
)
def test_a_stop_that_one_rank_asks_for_ends_all_ranks_as_in_one_process(groups, hook, steps):
    assert groups("ddp-2-workers")[1].run(scenarios.stop_on_the_last_rank, hook) == [steps, steps]


def test_an_exception_in_a_dataset_fails_the_run(groups):
    error = failures(groups("ddp-2-workers")[1], scenarios.fit_on, lambda rank: scenarios.loader(scenarios.Broken()))

    assert error == "OSError: unreadable sample"


def test_a_precision_that_xla_lacks_is_refused(groups):
    assert "bf16-mixed" in failures(
        groups("ddp-2-workers")[1], scenarios.fit, "ddp", modules.Plain, precision="16-true"
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_compiler_cannot_merge_an_activation_checkpoints_two_passes(groups, reentrant):
    graph = groups("ddp-2-workers")[1].run(scenarios.graph_of_recomputing, reentrant)[0]

    assert (graph.count(" opt-barrier("), graph.count(" tanh(")) == (1, 2)
