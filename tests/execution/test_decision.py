import random
from dataclasses import dataclass

import pytest

from airflow_provider_rayxla.execution.decision import Action, Earlier, Found, decide


@pytest.mark.parametrize(
    ("found", "returned", "on_retry", "after_clear"),
    [
        (Found.RUNNING, False, Action.ATTACH, Action.SUBMIT),
        (Found.STOPPING, False, Action.SUBMIT, Action.SUBMIT),
        (Found.ENDED, False, Action.SUBMIT, Action.SUBMIT),
        (Found.SUCCEEDED, False, Action.TAKE_RESULT, Action.TAKE_RESULT),
        (Found.SUCCEEDED, True, Action.TAKE_RESULT, Action.SUBMIT),
    ],
)
def test_what_retry_and_clear_mean(found, returned, on_retry, after_clear):
    assert decide(Earlier(found, True, False, returned)).action is on_retry
    assert decide(Earlier(found, True, True, returned)).action is after_clear
    for cleared in (False, True):
        changed = decide(Earlier(found, False, cleared, returned))
        assert (changed.action, changed.stop_first) == (Action.SUBMIT, True)


@dataclass
class SimulatedJob:
    arguments: int
    found: Found = Found.ENDED  # recorded, but not yet submitted
    returned: bool = False


@pytest.mark.parametrize("seed", range(300))
def test_no_sequence_of_events_gives_two_jobs_a_wrong_result_or_wasted_work(seed):
    chance = random.Random(seed)
    jobs, arguments, cleared = [], 0, False
    for _ in range(60):
        last = jobs[-1] if jobs else None
        event = chance.choice(["try", "try", "try dies early", "job ends", "stop is asked", "clear", "edit"])
        alive = last and last.found in (Found.RUNNING, Found.STOPPING)
        if event == "job ends" and alive:
            last.found = chance.choice([Found.SUCCEEDED, Found.ENDED])
        elif event == "stop is asked" and alive:
            last.found = Found.STOPPING
        elif event.startswith("try"):
            one_try(jobs, arguments, cleared, dies_early=event == "try dies early")
            cleared = False
        cleared |= event == "clear"
        arguments += event == "edit"
        assert all(job.found not in (Found.RUNNING, Found.STOPPING) for job in jobs[:-1])


def one_try(jobs, arguments, cleared, dies_early):
    last = jobs[-1] if jobs else None
    decision = decide(last and Earlier(last.found, last.arguments == arguments, cleared, last.returned))
    if decision.action is Action.SUBMIT:
        if last and last.arguments == arguments:
            assert cleared or last.found in (Found.ENDED, Found.STOPPING), "a retry threw good work away"
            assert last.returned or last.found is not Found.SUCCEEDED, "a result was never delivered"
        if decision.stop_first and last.found is not Found.SUCCEEDED:
            last.found = Found.ENDED
        jobs.append(SimulatedJob(arguments, Found.ENDED if dies_early else Found.RUNNING))
        return
    assert last.arguments == arguments, "another job's result would be returned"
    assert last.found is (Found.RUNNING if decision.action is Action.ATTACH else Found.SUCCEEDED)
    assert not (cleared and (last.returned or decision.action is Action.ATTACH)), "a Clear had no effect"
    last.returned |= decision.action is Action.TAKE_RESULT and not dies_early
