// The Training tab of a task instance.

import { gaps } from "./background.js";
import { muted } from "./dom.js";
import { followHost, keepShowing } from "./frame.js";
import { sectionsOf } from "./sections.js";
import { describe, failure, hasFailed, isLive, status } from "./status.js";
import { Task, taskAt } from "./task.js";

const LIVE_SECONDS = 2;
// A finished task can be cleared.
const ENDED_SECONDS = 10;

const NOTHING = "Nothing to show: this task does not preprocess, train, evaluate, predict or promote.";
const ELSEWHERE = "Some of this task's values are in a custom XCom backend, which Airflow's API does not read.";

const source = new Task(taskAt(followHost(), new URLSearchParams(location.search)));

const cause = (failed, error, page) => failed && failure(error, page);

function sections(task) {
  if (!task) return [[muted, "Airflow has no such task instance."]];
  const { instance, kind, error, page } = task;
  if (!kind) return [hasFailed(instance) && error ? [failure, error, page] : [muted, NOTHING]];
  const own = sectionsOf(task);
  return [
    [cause, hasFailed(instance) && !task.rejection, error, page],
    [status, describe(task)],
    gaps(),
    ...own,
    ...(task.elsewhere ? [[muted, ELSEWHERE]] : []),
  ];
}

keepShowing(async () => {
  const task = await source.load();
  return { sections: sections(task), seconds: task && isLive(task.instance) ? LIVE_SECONDS : ENDED_SECONDS };
});
