"""What a dataset is made from: everything that can change a row, and nothing else."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace

from airflow_provider_rayxla.protocol.codec import Json, digest
from airflow_provider_rayxla.protocol.errors import name_some
from airflow_provider_rayxla.store.datasets.sources import SourceFile
from airflow_provider_rayxla.store.root import Store

# Raise it with every change that makes the same file give other rows or other splits.
READER_VERSION = 1

# The key of rows that no hash assigns to a split: they go wherever their file is listed.
WHOLE = "*"

# The prefix of a column that is carried along for prediction's `keep_columns`, and that no model sees.
CARRIED = "rayxla.keep."


@dataclass(frozen=True)
class Reading:
    format: str | None = None
    read_options: Json = field(default_factory=dict)
    reader_version: int = READER_VERSION


@dataclass(frozen=True)
class Splitting:
    splits: dict[str, float] | None = None
    split_hash_by: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Function:
    """A user's function with what it depends on. `code` has a checksum per file, archived at `code_uri`.

    `kwargs_order` stands for the order of the keys inside `kwargs`, which a function may go by and `digest` ignores.
    """

    reference: str
    kwargs: Json = field(default_factory=dict)
    code: dict[str, str] = field(default_factory=dict)
    code_uri: str | None = None
    kwargs_order: str = ""


@dataclass(frozen=True)
class Preparation:
    """What turns raw rows into a model's input. `variables` has a checksum of each value, since some are secret."""

    transform: Function | None = None
    batch_format: str = "pandas"
    state_uri: str | None = None
    imports: list[str] = field(default_factory=list)
    runtime_env: Json = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    cache_version: str | None = None


def describe_environment(runtime_env: Json) -> Json:
    """The fields of a `Preparation` that stand for a job's runtime environment."""
    variables = runtime_env.get("env_vars", {})
    return {
        "runtime_env": {key: value for key, value in runtime_env.items() if key not in ("env_vars", "config")},
        # Credentials rotate, and choose no rows.
        "variables": {name: digest(value) for name, value in variables.items() if not name.startswith("AWS_")},
    }


@dataclass(frozen=True)
class Recipe:
    reading: Reading = Reading()
    splitting: Splitting = Splitting()
    preparation: Preparation = Preparation()
    carried: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, data: Json) -> Recipe:
        transform = data["preparation"]["transform"]
        preparation = Preparation(**{**data["preparation"], "transform": transform and Function(**transform)})
        return cls(Reading(**data["reading"]), Splitting(**data["splitting"]), preparation, data["carried"])

    def key(self, store: Store) -> str:
        return digest(store.relative(asdict(self)))

    def with_state(self, state_uri: str | None) -> Recipe:
        return replace(self, preparation=replace(self.preparation, state_uri=state_uri))


@dataclass(frozen=True)
class Request:
    """A recipe and its sources by split, or under `WHOLE` when a hash splits them. `fit` supplies the state."""

    recipe: Recipe
    sources: dict[str, list[SourceFile]]
    fit: Function | None = None
    refresh: bool = False

    @classmethod
    def from_json(cls, data: Json) -> Request:
        sources = {split: [SourceFile(**file) for file in files] for split, files in data["sources"].items()}
        return cls(Recipe.from_json(data["recipe"]), sources, data["fit"] and Function(**data["fit"]), data["refresh"])

    @property
    def files(self) -> list[SourceFile]:
        return [file for files in self.sources.values() for file in files]

    @property
    def training_files(self) -> list[SourceFile]:
        return self.sources.get(WHOLE) or self.sources.get("train", [])

    def fitted(self, state_uri: str) -> Request:
        return replace(self, recipe=self.recipe.with_state(state_uri), fit=None)

    def key(self, store: Store) -> str:
        sources = {split: [file.id for file in files] for split, files in self.sources.items()}
        return digest([self.recipe.key(store), sources, self.fit and store.relative(asdict(self.fit))])

    def fit_key(self, store: Store) -> str:
        """What the state depends on. The transform is not part of it, nor are the other splits' files."""
        preparation = replace(self.recipe.preparation, transform=None, batch_format="")
        recipe = replace(self.recipe, preparation=preparation)
        return replace(self, recipe=recipe, sources={"train": self.training_files}).key(store)


def _function_changes(name: str, old: Function | None, new: Function | None) -> list[str]:
    if old is None or new is None or old.reference != new.reference:
        return [name] if old != new else []
    edited = sorted(file for file in {*old.code, *new.code} if old.code.get(file) != new.code.get(file))
    return [f"{name}_kwargs"] * (old.kwargs_order != new.kwargs_order) + [
        f"the code of {name} ({name_some(edited)})"
    ] * bool(edited)


def _sections(recipe: Recipe) -> list[Json]:
    return [asdict(section) for section in (recipe.reading, recipe.splitting, recipe.preparation)]


def explain_miss(old: Request | None, new: Request) -> str:
    """Why the dataset that a task made last time will not do."""
    if new.refresh:
        return "refresh=True"
    if old is None:
        return "this task has not made a dataset in this store before"
    names = {"state_uri": "the fitted state", "variables": "runtime_env's env_vars", "reader_version": "the reader"}
    before, after = (
        {key: value for part in _sections(request.recipe) for key, value in part.items() if key != "transform"}
        for request in (old, new)
    )
    changed = [names.get(key, key) for key in after if before[key] != after[key]]
    changed += _function_changes("transform", old.recipe.preparation.transform, new.recipe.preparation.transform)
    changed += _function_changes("fit", old.fit, new.fit)
    reasons = [f"changed: {', '.join(changed)}"] if changed else []
    was, now = ({file.name: file.id for file in request.files} for request in (old, new))
    for what, files in (
        ("new", [name for name in now if name not in was]),
        ("changed", [name for name in now if was.get(name, now[name]) != now[name]]),
        ("removed", [name for name in was if name not in now]),
    ):
        reasons += [f"{len(files)} {what} ({name_some(files, 3)})"] if files else []
    if not reasons and old.sources != new.sources:
        reasons.append("files moved between splits, or changed their order")
    return "; ".join(reasons) or "cached shards are missing or damaged, or the last try did not finish"
