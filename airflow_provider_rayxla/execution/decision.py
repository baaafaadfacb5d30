"""What a try does about the job of an earlier try. Pure functions over plain data."""

from dataclasses import dataclass
from enum import Enum


class Found(Enum):
    """What became of the earlier job."""

    RUNNING = "still runs"
    STOPPING = "was told to stop"
    ENDED = "failed, was stopped or is lost"
    SUCCEEDED = "succeeded"


class Action(Enum):
    ATTACH = "attach"
    TAKE_RESULT = "take its result"
    SUBMIT = "submit"


@dataclass(frozen=True)
class Earlier:
    """What is known about the job of an earlier try."""

    found: Found
    same_arguments: bool
    # Whether someone cleared the task since the last try.
    cleared: bool
    # Whether a try has already returned the job's result to Airflow.
    returned: bool


@dataclass(frozen=True)
class Decision:
    """What this try does, and why."""

    action: Action
    reason: str
    # Whether to stop the earlier job first, and confirm that it has ended.
    stop_first: bool = False


def decide(earlier: Earlier | None) -> Decision:
    if earlier is None:
        return Decision(Action.SUBMIT, "this task has no earlier job")
    changed = "the task's arguments changed"
    if earlier.found is Found.SUCCEEDED:
        if earlier.same_arguments and not (earlier.returned and earlier.cleared):
            return Decision(Action.TAKE_RESULT, "the earlier job succeeded")
        reason = "the task was cleared after it succeeded" if earlier.same_arguments else changed
        # A job that has written its result may not have exited yet.
        return Decision(Action.SUBMIT, reason, stop_first=True)
    if earlier.found is not Found.RUNNING:
        reason = f"the earlier job {earlier.found.value}"
        return Decision(Action.SUBMIT, reason, stop_first=True)
    if earlier.same_arguments and not earlier.cleared:
        return Decision(Action.ATTACH, "the earlier job still runs")
    return Decision(Action.SUBMIT, "the task was cleared" if earlier.cleared else changed, stop_first=True)
