// The top of the Training tab: why it failed, whether it is healthy, and when it will end.

import { epoch, now } from "./api.js";
import { badge, bar, el, figures, muted, notice } from "./dom.js";
import { clock, count, duration, moment, outOf, sentence } from "./format.js";
import { airflowLink } from "./frame.js";

// A job writes at least every 20 s, and its watcher copies that at least every 40 s.
const SILENT_SECONDS = 90;
// A job reports up to ten times less often as it ages, as `slowdown` in protocol/progress.py defines.
const slowerBy = (age) => 12 * (Math.min(10, Math.max(1, age / 360)) - 1);
const STILL_SECONDS = 300;
const WAITING = "waiting for resources";

const isQueued = ({ state }) => ["queued", "scheduled", "restarting"].includes(state);

export const isLive = (instance) => ["running", "deferred"].includes(instance.state) || isQueued(instance);

export const hasFailed = ({ state }) => ["failed", "up_for_retry"].includes(state);

export function failure(error, page) {
  const log = airflowLink(page, "Open the log");
  if (!error) {
    const text = "It was marked failed, its process was killed, or it failed outside its job. ";
    return notice("bad", "The task ended without an error of its own", el("p", {}, text, log));
  }
  const title = error.rank === null ? error.type : `${error.type} on rank ${error.rank}`;
  const trace =
    error.traceback && el("details", { open: "open" }, el("summary", {}, "Details"), el("pre", {}, error.traceback));
  return notice("bad", title, el("p", {}, error.message), trace, el("p", {}, log));
}

function headline({ instance, kind, progress, result, comparison, rejection, check }) {
  const phase = progress?.failed_in ?? progress?.phase;
  const during = phase && !["done", "failed"].includes(phase) ? ` while ${phase}` : "";
  // Until the next try begins, XCom still holds the last one's values.
  if (isQueued(instance)) return ["Waiting for an Airflow worker", "live"];
  if (!instance.state || instance.state === "upstream_failed") return ["Not started", ""];
  if (rejection) return ["Not promoted", "warn"];
  if (check?.anomaly_count) return ["The data looks wrong", instance.state === "failed" ? "bad" : "warn"];
  if (check) return check.files_checked ? ["The data looks sound", "good"] : ["Nothing was checked", ""];
  if (instance.state === "success") {
    const done = { preprocess: "Data ready", train: "Trained", evaluate: "Evaluated", predict: "Predicted" };
    const title = { ...done, promote: "Promoted", rollback: "Rolled back" }[kind];
    const worked = !during && (progress || result || comparison);
    return worked ? [title, "good"] : [`Marked successful${during}`, "warn"];
  }
  if (hasFailed(instance)) return [`Failed${during}`, "bad"];
  if (!isLive(instance)) return ["Did not run", ""];
  if (phase === "done" || progress?.phase === "failed") return ["Ending", "live"];
  return [sentence(phase ?? "starting"), [WAITING, "restarting"].includes(phase) ? "warn" : "live"];
}

/** What is wrong with a job that should be moving, if anything. */
function worry({ progress, updatedAt }) {
  if (!updatedAt) return null;
  const silent = now() - updatedAt;
  const still = updatedAt - (progress.advanced_at ?? updatedAt);
  if (silent > SILENT_SECONDS + slowerBy(updatedAt - (progress.started_at ?? updatedAt))) {
    return `No word from the job for ${duration(silent)}. The job, the store or Airflow's triggerer may be down.`;
  }
  return still > STILL_SECONDS && progress.phase !== WAITING ? `No progress for ${duration(still)}.` : null;
}

function numbers({ instance, progress, updatedAt }, moving) {
  const at = progress ?? {};
  const started = epoch(instance.start_date);
  const ended = isLive(instance) ? !isQueued(instance) && now() : instance.state && epoch(instance.end_date);
  const left = moving && typeof at.seconds_left === "number" ? Math.max(0, updatedAt + at.seconds_left - now()) : null;
  return [
    ["Epoch", typeof at.epoch === "number" && outOf(at.epoch + 1, at.total_epochs)],
    at.failed_step
      ? ["Failed in step", outOf(at.failed_step, at.total_steps)]
      : ["Step", outOf(at.step, at.total_steps)],
    [sentence(at.unit ?? ""), isLive(instance) && outOf(at.done, at.total)],
    ["Rows per second", (moving || !isLive(instance)) && count(at.rows_per_second)],
    ["Time left", duration(left)],
    ["Ends at about", left !== null && (left < 43_200 ? clock : moment)(now() + left)],
    [isLive(instance) ? "Running for" : "Took", started && ended && duration(ended - started)],
  ];
}

/** Plain data for `status`, so that it is redrawn only when it would look different. */
export function describe(task) {
  const { instance, progress, updatedAt } = task;
  const [title, tone] = headline(task);
  const active = isLive(instance) && !isQueued(instance);
  const problem = active ? worry(task) : null;
  const [done, total] = progress?.total_steps
    ? [progress.step, progress.total_steps]
    : [progress?.done, progress?.total];
  const tries = instance.try_number > 1 ? `, try ${instance.try_number}` : "";
  return {
    title,
    tone: problem ? "warn" : tone,
    state: `${(instance.state ?? "no state").replaceAll("_", " ")}${tries}`,
    fresh: isLive(instance)
      ? updatedAt && `Updated ${duration(now() - updatedAt)} ago`
      : moment(epoch(instance.end_date)),
    problem,
    detail:
      active || hasFailed(instance)
        ? progress?.detail
        : !instance.state && (progress || task.result) && "Below is the last try.",
    // Early stopping finishes before the planned step.
    share: total ? (tone === "good" ? 1 : (done ?? 0) / total) : null,
    numbers: numbers(task, active && !problem && progress?.phase === "training"),
  };
}

export function status({ title, tone, state, fresh, problem, detail, share, numbers }) {
  const percent = Math.floor(100 * Math.min(1, share));
  const attributes = { role: "progressbar", "aria-valuenow": percent, "aria-label": title, title: `${percent}%` };
  return [
    el("div", { class: "row" }, el("h1", {}, title), badge(state, tone), el("span", { class: "muted end" }, fresh)),
    problem && notice("warn", problem),
    detail && muted(detail),
    share !== null && bar([[share, tone]], attributes),
    figures(numbers),
  ];
}
