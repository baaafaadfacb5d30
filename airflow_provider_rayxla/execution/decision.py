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
    """`returned`: a try handed the job's result to Airflow. `cleared`: someone cleared the task since the last try."""

    found: Found
    same_arguments: bool
    cleared: bool
    returned: bool


@dataclass(frozen=True)
class Decision:
    """`stop_first`: confirm that the earlier job ended."""

    action: Action
    reason: str
    stop_first: bool = False


def decide(earlier: Earlier | None) -> Decision:
    if earlier is None:
        return Decision(Action.SUBMIT, "this task has no earlier job")
    changed = "the task's arguments changed"
    if earlier.found is Found.SUCCEEDED:
        if earlier.same_arguments and not (earlier.returned and earlier.cleared):
            return Decision(Action.TAKE_RESULT, "the earlier job succeeded")
        reason = "the task was cleared after it succeeded" if earlier.same_arguments else changed
        # A job that has written its result may still be on its way out.
        return Decision(Action.SUBMIT, reason, stop_first=True)
    if earlier.found is not Found.RUNNING:
        reason = f"the earlier job {earlier.found.value}"
        return Decision(Action.SUBMIT, reason, stop_first=True)
    if earlier.same_arguments and not earlier.cleared:
        return Decision(Action.ATTACH, "the earlier job still runs")
    return Decision(Action.SUBMIT, "the task was cleared" if earlier.cleared else changed, stop_first=True)
