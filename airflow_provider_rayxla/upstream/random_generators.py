"""Giving one thread its own global random generators, while the others keep the process's.

Python, NumPy and PyTorch each have one generator for the whole process, and no way to scope it. So their functions are
replaced by ones that look at the calling thread. Importing this module imports neither NumPy nor PyTorch.
"""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from airflow_provider_rayxla.upstream.patching import replaced

# The calling thread's own generators, by library.
_own: ContextVar[dict[str, Any] | None] = ContextVar("own_generators", default=None)

# PyTorch's functions for the global generator, with the method of a `Generator` that does the same.
_TORCH_STATE = {
    "manual_seed": "manual_seed",
    "seed": "seed",
    "initial_seed": "initial_seed",
    "get_rng_state": "get_state",
    "set_rng_state": "set_state",
}
# PyTorch's functions and methods that draw from the global generator unless they are given one.
_TORCH_DRAWS = {
    *("rand", "randn", "randint", "randperm", "normal", "bernoulli", "multinomial", "poisson", "binomial"),
    *("uniform_", "normal_", "random_", "bernoulli_", "exponential_", "geometric_", "log_normal_", "cauchy_"),
    *("kaiming_uniform_", "_standard_gamma", "_sample_dirichlet"),
}
# These take no generator. The value is the method that draws the same numbers into an empty tensor.
_TORCH_DRAWS_LIKE = {"rand_like": "uniform_", "randn_like": "normal_", "randint_like": "random_"}


@cache
def _by_thread(library: str, method: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    """It keeps working after the block, since a module that is imported meanwhile may hold on to it."""

    @wraps(stock)
    def function(*args: Any, **kwargs: Any) -> Any:
        own = (_own.get() or {}).get(library)
        return stock(*args, **kwargs) if own is None else getattr(own, method)(*args, **kwargs)

    return function


def _torch_mode(torch: Any, generator: Any) -> Any:
    class OwnGenerator(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            name, kwargs = getattr(function, "__name__", ""), kwargs or {}
            if name in _TORCH_DRAWS or name in _TORCH_DRAWS_LIKE:
                given = (one for one in (*args, *kwargs.values()) if isinstance(one, torch.Tensor))
                on_host = torch.device(kwargs.get("device") or next((one.device for one in given), "cpu")).type == "cpu"
                if on_host and name in _TORCH_DRAWS_LIKE and "high" not in kwargs:
                    empty = torch.empty_like(args[0], **kwargs)
                    getattr(empty.detach(), _TORCH_DRAWS_LIKE[name])(*args[1:], generator=generator)
                    return empty
                if on_host and name in _TORCH_DRAWS and kwargs.get("generator") in (None, torch.default_generator):
                    kwargs = {**kwargs, "generator": generator}
            return function(*args, **kwargs)

    return OwnGenerator()


@contextmanager
def own_generators(seed: int) -> Iterator[None]:
    """Within the block, this thread draws what the global generators would give after seeding them.

    A function that was imported by name before the block, and PyTorch's dropout, still draw from the process's
    generator. One thread at a time may enter.
    """
    import numpy as np

    own: dict[str, Any] = {"python": random.Random(seed), "numpy": np.random.RandomState(seed)}
    with ExitStack() as undo:
        for library, module in (("python", random), ("numpy", np.random)):
            for name in (name for name in module.__all__ if callable(getattr(own[library], name, None))):
                undo.enter_context(replaced(module, name, _by_thread(library, name, getattr(module, name))))
        # scikit-learn and SciPy take NumPy's global generator from here.
        shared = np.random.mtrand._rand

        class ByThread(np.random.RandomState):
            def __getattribute__(self, name: str) -> Any:
                return getattr((_own.get() or {}).get("numpy", shared), name)

        undo.enter_context(replaced(np.random.mtrand, "_rand", ByThread()))
        if torch := sys.modules.get("torch"):
            own["torch"] = torch.Generator().manual_seed(seed)
            for module in (torch, torch.random):
                for name, method in _TORCH_STATE.items():
                    undo.enter_context(replaced(module, name, _by_thread("torch", method, getattr(module, name))))
            undo.enter_context(_torch_mode(torch, own["torch"]))
        undo.callback(_own.reset, _own.set(own))
        yield
