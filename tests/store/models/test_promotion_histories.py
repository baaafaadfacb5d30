"""Seeded histories of an alias, through the operators: promotions, rollbacks, and retries of any earlier task."""

import json
import math
import random
from collections import Counter

import pytest
from airflow.sdk.exceptions import AirflowSkipException

from airflow_provider_rayxla import PromoteCheckpointOperator, RollbackModelOperator
from airflow_provider_rayxla.errors import ConfigurationError
from tests.released.task_instance import TaskInstance


class Alias:
    """The alias's files, and what the manual says must follow from them."""

    def __init__(self, folder, mode, chance):
        self.folder, self.mode = folder, mode
        # Whole numbers, so that a gain equal to min_improvement is exactly that.
        self.scores = {self._checkpoint(name): chance.choice([*range(8), math.nan]) for name in range(10)}
        self.banned, self.held, self.tasks = set(), False, []

    def _checkpoint(self, name):
        path = self.folder / f"{name}.ckpt"
        path.touch()
        return str(path)

    def entries(self):
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("store/models/m/production/*.json"))]

    def champion(self):
        return next((entry["checkpoint_uri"] for entry in reversed(self.entries())), None)

    def run(self, kind, arguments, state=()):
        """One try. Returns its result, or None if it was rejected or had nothing to return to."""
        instance = TaskInstance(self.folder, "run", state)
        operator = kind(task_id="task", model_name="m", store=f"{self.folder}/store", aws_conn_id=None, **arguments)
        try:
            result = instance.execute(operator)
        except AirflowSkipException:
            return None
        except ConfigurationError as error:
            assert "to return to" in str(error) or "nothing to roll back" in str(error)
            return None
        self.tasks.append((kind, arguments, instance.state, result))
        return result

    def promote(self, chance):
        uri, champion = chance.choice(list(self.scores)), self.champion()
        margin, threshold, release = chance.choice([0, 0, 1, 2]), chance.choice([None, 3]), chance.random() < 0.4
        score, sign = self.scores[uri], 1 if self.mode == "max" else -1
        gain = sign * (score - self.scores[champion]) if champion else math.inf
        passes = not math.isnan(score) and (threshold is None or sign * (score - threshold) >= 0)
        wins = passes and gain > 0 and gain >= margin and uri not in self.banned and (release or not self.held)
        candidate = {"checkpoint_uri": uri, "metrics": {"score": score}, "dataset_uri": "/rows.json", "split": "test"}
        rules = {"metric_mode": self.mode, "min_improvement": margin, "threshold": threshold, "release_hold": release}

        result = self.run(PromoteCheckpointOperator, {"candidate": candidate, "metric": "score", **rules})

        assert (bool(result), self.champion()) == (wins, uri if wins else champion)
        self.held &= not wins
        return "promoted" if wins else "rejected"

    def roll_back(self, chance):
        before, champion, hold = self.entries(), self.champion(), chance.random() < 0.3
        version = chance.choice([None, None, chance.randint(1, len(before))]) if before else None

        if not self.run(RollbackModelOperator, {"to_version": version, "hold": hold}):
            assert self.entries() == before and version is None
            return "refused"

        if version:
            assert self.champion() == before[version - 1]["checkpoint_uri"]
        else:
            assert self.champion() in {entry["checkpoint_uri"] for entry in before} - self.banned - {champion}
        self.banned, self.held = (self.banned | {champion}) - {self.champion()}, self.held or hold
        return "rolled back"

    def retry(self, chance):
        """A task that moved the alias died before Airflow heard of it. Others may have moved the alias since."""
        if not self.tasks:
            return "refused"
        before, (kind, arguments, state, result) = self.entries(), chance.choice(self.tasks)

        assert (self.run(kind, arguments, state), self.entries()) == (result, before)
        return "retried"


@pytest.mark.parametrize("mode", ["min", "max"])
def test_only_a_better_model_is_promoted_and_no_retry_moves_the_alias_again(mode, tmp_path_factory):
    seen = Counter()
    for seed in range(8):
        chance = random.Random(f"{mode} {seed}")
        alias = Alias(tmp_path_factory.mktemp(f"{mode}-seed-{seed}-"), mode, chance)
        for _ in range(25):
            before = alias.entries()
            seen[chance.choice([*[alias.promote] * 5, alias.roll_back, alias.retry])(chance)] += 1
            assert alias.entries()[: len(before)] == before
        entries = alias.entries()
        assert [entry["version"] for entry in entries] == list(range(1, len(entries) + 1))
        assert [e["previous_checkpoint_uri"] for e in entries[1:]] == [e["checkpoint_uri"] for e in entries[:-1]]

    assert min(seen[outcome] for outcome in ("promoted", "rejected", "rolled back", "retried")) >= 5, seen
