"""Recording what the user's code answers for a few inputs, and refusing it later if it answers otherwise."""

import base64
import dataclasses
import numbers
import platform
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from airflow_provider_rayxla.protocol.errors import ChangedModelError, name_some
from airflow_provider_rayxla.protocol.proof import Answer, Dependencies, Proof
from airflow_provider_rayxla.usercode import building, dependencies
from airflow_provider_rayxla.usercode.seeding import seeded

if TYPE_CHECKING:
    import pyarrow as pa

ROUNDING = 1e-3
WAY_OUT = "Restore what differs, or train again. To use it as it is now, pass allow_changed_model=True."
_MOST_VALUES = 1024
_DRAWS = 16

Answers = dict[str, Answer]


def leaves(value: Any, name: str = "output") -> Iterator[tuple[str, Any]]:
    """The arrays in nested outputs, by name. Objects that hold no numbers and no text are left out."""
    if hasattr(value, "column_names"):
        for column in value.column_names:
            yield from leaves(_from_arrow(value[column].combine_chunks()), column)
    elif hasattr(value, "detach"):
        tensor = value.detach().cpu()
        if str(tensor.layout) == "torch.strided" and not tensor.is_nested:
            yield name, (tensor.float() if "bfloat16" in str(tensor.dtype) else tensor).numpy()
    elif hasattr(value, "to_numpy"):
        yield name, value.to_numpy()
    elif isinstance(value, np.ndarray | np.generic | str | bytes | int | float) or (
        isinstance(value, list | tuple) and all(isinstance(item, str | int | float) for item in value)
    ):
        yield name, np.asarray(value)
    else:
        for key, item in _parts(value):
            yield from leaves(item, f"{name}[{key!r}]")


def _parts(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return list(enumerate(value)) if isinstance(value, list | tuple) else []


def _from_arrow(column: Any) -> Any:
    while hasattr(column, "value_lengths"):
        column = column.flatten()
    if hasattr(column.type, "fields"):
        return {field.name: _from_arrow(values) for field, values in zip(column.type, column.flatten(), strict=True)}
    return column.to_numpy(zero_copy_only=False)


def as_text(array: Any) -> list[str]:
    """Each value. An object that is neither text nor a number is only named, since its text may hold its address."""
    plain = (str, bytes, numbers.Number)
    values = array.reshape(-1).tolist()
    return [(str(one) if isinstance(one, plain) else type(one).__name__)[:200] for one in values]


def _summary(outputs: Any) -> Answers:
    found = {}
    for name, array in leaves(outputs):
        some = array.reshape(-1)[np.linspace(0, array.size - 1, min(array.size, _MOST_VALUES)).astype(int)]
        found[name] = Answer([size for size in array.shape if size != 1], as_text(some), array.dtype.kind == "f")
    return found


def _answers(run: Callable[[], Any], seed: int) -> Answers:
    with seeded(seed):
        return _summary(run())


def are_same(one: Any, other: Any) -> bool:
    """Whether two outputs differ only by rounding."""
    others = _summary(other)
    return all(_is_same(answer, others.get(name), ROUNDING) for name, answer in _summary(one).items())


def _generators() -> str:
    return f"{platform.machine()} {np.__version__} {getattr(sys.modules.get('torch'), '__version__', '')}"


def record(run: Callable[[], Any], tolerance: float = ROUNDING, unstable: list[str] | None = None) -> Proof:
    """Call `run`, and once more to find the `unstable` outputs unless an earlier proof has named them."""
    answers = _answers(run, 0)
    if unstable is None:
        again = _answers(run, 0)
        unstable = [name for name in answers if answers[name] != again.get(name)]

    def describes_the_call(name: str) -> bool:
        """Such an output is the same in every row, like the time or the host's name."""
        return len(set(answers[name].values)) <= 1 and (name in unstable or not answers[name].is_float)

    kept = {name: answer for name, answer in answers.items() if not describes_the_call(name)}
    return Proof(kept, unstable, tolerance, _generators())


def _numbers(answer: Answer) -> Any:
    return np.array(answer.values, dtype=np.float64)


def is_close(now: Any, then: Any, tolerance: float = ROUNDING) -> Any:
    """For each value, whether only rounding differs. That is small against the value, and against the values' range."""
    finite = then[np.isfinite(then)]
    if not finite.size:
        return (now == then) | (np.isnan(now) & np.isnan(then))
    scale = np.minimum(np.nan_to_num(abs(then)) + np.median(abs(finite)), np.ptp(finite))
    allowed = tolerance * (scale + abs(finite).max() / 100) + 1e-7
    return np.isclose(now, then, rtol=0, atol=allowed, equal_nan=True)


def _is_same(then: Answer, now: Answer | None, tolerance: float) -> bool:
    if now is None or now.shape != then.shape:
        return False
    if then.is_float and now.is_float:
        return bool(is_close(_numbers(now), _numbers(then), tolerance).all())
    return now.values == then.values


def _could_be_drawn(name: str, proof: Proof, draws: list[Answers]) -> bool:
    """Whether an output is random, and most of its recorded values lie near those of the `draws`."""
    then, found = proof.answers[name], [draw[name] for draw in draws if name in draw]
    if not found or any(_is_same(then, one, proof.tolerance) for one in found):
        return bool(found)
    if all(_is_same(found[0], one, proof.tolerance) for one in found):
        # Randomness that is rare may not have shown in these draws.
        return name in proof.unstable and not then.is_float
    if not all(one.is_float and then.is_float and one.shape == then.shape for one in found):
        return True
    values, recorded = np.array([_numbers(one) for one in found]), _numbers(then)
    low, high = values.min(0), values.max(0)
    near = is_close(np.clip(recorded, 2 * low - high, 2 * high - low), recorded, proof.tolerance)
    return bool(near.mean() >= 0.5)


def _changed(proof: Proof, run: Callable[[], Any]) -> str | None:
    """Describe the first output that is no longer what it was."""
    now = _answers(run, 0)
    names = [name for name, then in proof.answers.items() if not _is_same(then, now.get(name), proof.tolerance)]
    # Code that samples gives the same numbers for the same seed, unless the seed does not reach its generator. Two
    # calls may not show that, if the code seldom changes a value.
    varies = (_answers(run, 0) != now for _ in range(_DRAWS))
    if names and (proof.unstable or proof.generators != _generators() or any(varies)):
        draws = [_answers(run, seed) for seed in range(1, _DRAWS + 1)]
        names = [name for name in names if not _could_be_drawn(name, proof, draws)]
    if not names:
        return None
    then, found = proof.answers[names[0]], now.get(names[0])
    if found is None or found.shape != then.shape:
        return f"{names[0]} had the shape {tuple(then.shape)}, and now has {tuple(found.shape) if found else 'none'}"
    if then.is_float and found.is_float:
        at = int(np.argmin(is_close(_numbers(found), _numbers(then), proof.tolerance)))
        return f"{names[0]} was {float(then.values[at]):.6g}, and is now {float(found.values[at]):.6g}"
    old, new = next(pair for pair in zip(then.values, found.values, strict=True) if pair[0] != pair[1])
    return f"{names[0]} was {old}, and is now {new}"


def verify(proof: Proof, run: Callable[[], Any], what: str, recorded: Dependencies | None) -> None:
    """Raise `ChangedModelError` unless `run` answers as it did. `what` names the code, at the start of a sentence."""
    traceback = None
    try:
        change = _changed(proof, run)
    except MemoryError:
        raise
    except Exception as error:
        cause = building.as_typed(error)
        change, traceback = f"it fails with {cause.message.rstrip('.')}", cause.traceback
    if change is None:
        return
    differences = dependencies.differences(recorded or Dependencies())
    reason = f"These differ from its training: {name_some(differences, 20)}."
    if not differences:
        reason = (
            "No package or variable that it is known to use differs. It may read a file that has changed, or have "
            "state that is random or set in training, and that belongs in a buffer or in on_save_checkpoint."
        )
    raise ChangedModelError(
        f"{what} no longer answers as in its training: {change}. {reason} {WAY_OUT}", traceback=traceback
    )


def encode_rows(rows: "pa.Table") -> str:
    import pyarrow as pa

    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows)
    return base64.b64encode(sink.getvalue()).decode()


def decode_rows(text: str) -> "pa.Table":
    import pyarrow as pa

    return pa.ipc.open_stream(base64.b64decode(text)).read_all()
