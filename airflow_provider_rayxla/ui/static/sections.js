// What the Training tab shows below the status, for each kind of task.

import { chart } from "./chart.js";
import { badge, bar, card, copyable, el, facts, figures, muted, notice, table } from "./dom.js";
import { count, duration, number, plural, sentence } from "./format.js";

const ACTIVITIES = ["start-up", "compiling", "waiting for data", "steps", "validation", "checkpoints"];

export const metrics = (values) =>
  figures(Object.entries(values ?? {}).map(([name, value]) => [name, number(value)]));

function xlaWarning(warning) {
  return warning && notice("warn", "XLA keeps compiling", el("p", {}, warning));
}

function curves(series, marks, omitted) {
  const drawable = Object.entries(series ?? {}).filter(([, points]) => points.length);
  if (!drawable.length) return null;
  drawable.sort(([one], [other]) => (other === "loss") - (one === "loss") || one.localeCompare(other));
  const steps = [...drawable.flatMap(([, points]) => points.map(([step]) => step)), ...Object.values(marks ?? {}).flat()];
  const options = { unit: "step", span: [Math.min(...steps), Math.max(...steps)], marks };
  const key = (tone, sign, text) => el("span", { class: tone }, el("b", {}, sign), ` ${text}`);
  return [
    el("div", { class: "grid" }, drawable.map(([name, points]) => chart(name, points, options))),
    el(
      "p",
      { class: "row key" },
      marks?.checkpoints?.length > 0 && key("good", "▲", "checkpoint"),
      marks?.resumes?.length > 0 && key("warn", "┆", `resumed at step ${marks.resumes.slice(-5).map(count).join(", ")}`),
      drawable.some(([, points]) => points.some(([, value]) => value === null)) && key("bad", "●", "not finite"),
      omitted > 0 && el("span", {}, `${plural(omitted, "more metric")} in the run's history in the store`),
    ),
  ];
}

function checkpoints(saved, chosen, monitor) {
  if (!saved?.length) return null;
  const rows = saved.toReversed().map(({ uri, step, epoch, score }) => [
    count(step),
    count(epoch + 1),
    ...(monitor ? [score === null ? "–" : number(score)] : []),
    uri === chosen && badge(score === null ? "latest" : "best", "good"),
    copyable(uri),
  ]);
  return card("Checkpoints", table(["Step", "Epoch", ...(monitor ? [monitor] : []), "", "URI"], rows));
}

function timeSpent(seconds, xla) {
  const parts = ACTIVITIES.map((name, index) => [name, seconds?.[name] ?? 0, `part-${index}`]);
  const total = parts.reduce((sum, [, spent]) => sum + spent, 0);
  if (!total) return null;
  const fallbacks = Object.keys(xla?.cpu_fallbacks ?? {});
  const label = ([name, spent, tone]) =>
    el("span", {}, el("span", { class: `swatch ${tone}` }), `${name} `, el("b", {}, spent < 1 ? "under 1 s" : duration(spent)));
  return card(
    "Where the time went",
    bar(parts.map(([, spent, tone]) => [spent / total, tone]), { "aria-hidden": "true" }),
    el("p", { class: "row" }, parts.filter(([, spent]) => spent).map(label)),
    xla && muted(`XLA compiled ${plural(xla.compilations, "graph")}.`),
    fallbacks.length > 0 && muted(`Run on the CPU instead of the device: ${fallbacks.join(", ")}.`),
  );
}

function workers({ device, num_workers: amount, devices_per_worker: devices, strategy }) {
  const each = devices > 1 ? ` of ${devices} devices` : "";
  return device && [`${plural(amount, "worker")}${each} on ${device}`, strategy?.toUpperCase()].filter(Boolean).join(", ");
}

/** `uris` are `[name, text to copy]`. */
function details(device, uris) {
  const rows = facts([["Device", device], ...uris.map(([name, uri]) => [name, copyable(uri)])]);
  return rows && card("Details", rows);
}

function earlierRun({ metrics: values, checkpoint_uri: uri }) {
  const text = "Data, code and arguments equal those of a finished run, so no job was needed.";
  return card("Result", muted(text), metrics(values), facts([["Checkpoint", copyable(uri)]]));
}

function cache(result, reason, reused, total) {
  if (!result && !reason) return null;
  const outcome = result?.cache ?? (reused ? "partial" : "miss");
  const why = reason ? `${sentence(reason)}.` : outcome === "hit" && "Sources, code and arguments are unchanged.";
  const tone = { hit: "good", partial: "live", miss: "warn" }[outcome];
  return card(
    null,
    el("div", { class: "row" }, el("h2", {}, "Cache"), badge(outcome, tone), el("span", {}, why)),
    figures([
      [result ? "Files processed" : "Files to process", count(result?.files_processed ?? total)],
      ["Files reused", count(result?.files_reused ?? reused)],
      ...Object.entries(result?.rows_by_split ?? {}).map(([split, rows]) => [`Rows in ${split}`, count(rows)]),
    ]),
  );
}

function evaluation(result) {
  if (!result) return null;
  if (!result.metrics) return muted("The alias does not exist yet, so there was nothing to evaluate.");
  const warning = result.warning && el("p", {}, result.warning);
  return card(`Over ${plural(result.rows, "row")} of the split “${result.split}”`, metrics(result.metrics), warning);
}

function prediction(result) {
  return result && card(`${plural(result.rows, "prediction")}`, copyable(result.predictions_uri));
}

function aliasMove(result, comparison, rejection) {
  if (rejection) return notice("warn", "The alias did not move", el("p", {}, rejection));
  const uris = [["Now in use", result?.checkpoint_uri], ["Before", result?.previous_checkpoint_uri]];
  const rows = facts(uris.map(([name, uri]) => [name, copyable(uri)]));
  return result && card(`Version ${result.version}`, comparison && el("p", {}, comparison), rows);
}

/** The sections for a task, as `keepShowing` takes them. */
export function sectionsOf({ kind, progress, result, comparison, rejection }) {
  const at = progress ?? {};
  const uris = [
    ["Dataset", result?.dataset_uri ?? at.dataset_uri],
    ["Fitted state", result?.state_uri],
    ["Checkpoint", ["evaluate", "predict"].includes(kind) ? (result?.checkpoint_uri ?? at.checkpoint) : null],
    ["Run", result?.run_uri ?? at.run_uri],
    ["Artifacts", result?.artifacts_uri ?? at.artifacts_uri],
    ["Ray job", at.job_id],
  ];
  const own = {
    preprocess: [[cache, result, at.cache_reason, at.reused, at.total]],
    train:
      result && !progress
        ? [[earlierRun, result]]
        : [
            [xlaWarning, at.xla?.warning],
            [curves, at.curves, at.marks, at.curves_omitted],
            [checkpoints, at.checkpoints, at.checkpoint_uri, at.monitor],
            [timeSpent, at.seconds, at.xla],
          ],
    evaluate: [[evaluation, result]],
    predict: [[prediction, result]],
  };
  return [...(own[kind] ?? [[aliasMove, result, comparison, rejection]]), [details, workers(at), uris]];
}
