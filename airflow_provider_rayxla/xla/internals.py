"""Every use of Lightning's private API by the strategies. `tests/xla/test_internals.py` fails when one changes."""

from typing import Any


def skip_sigterm_broadcast(trainer: Any) -> None:
    """Before each batch Lightning broadcasts a flag on the device and reads it: one device sync per step.

    The flag can never be set here, because Ray Train runs the loop off the main thread, where signals do not arrive.
    """
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None


def syncs_batch_norm(strategy: Any) -> bool:
    return strategy._layer_sync is not None
