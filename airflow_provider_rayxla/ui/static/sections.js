// What the Training tab shows below the status, for each kind of task.

import { dataCheck } from "./anomalies.js";
import { comparison } from "./comparing.js";
import { curves } from "./curves.js";
import { columns } from "./differences.js";
import { badge, bar, card, copyable, el, facts, figures, metrics, muted, notice, swatch, table } from "./dom.js";
import { evaluation, slices } from "./evidence.js";
import { clock, count, duration, number, outOf, plural, sentence, stopped } from "./format.js";
import { withLinks } from "./origins.js";
import { inUseNow } from "./peers.js";
import { aliasMove } from "./versions.js";

const ACTIVITIES = ["start-up", "compiling", "waiting for data", "steps", "validation", "checkpoints", "restarting"];

function xlaWarning(warning) {
  return warning && notice("warn", "XLA keeps compiling", el("p", {}, warning));
}

function restarts(all) {
  const line = ({ at, step, cause }) =>
    el("p", {}, `${clock(at)}${step ? `, after step ${count(step)}` : ""}: ${stopped(cause)}`);
  return (
    all?.length > 0 &&
    notice(
      "warn",
      `The workers were lost and restarted ${all.length > 1 ? `${all.length} times` : "once"}`,
      all.map(line),
    )
  );
}

function checkpoints(saved, chosen, monitor) {
  if (!saved?.length) return null;
  const rows = saved
    .toReversed()
    .map(({ uri, step, epoch, score }) => [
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
    el("span", {}, swatch(tone), `${name} `, el("b", {}, spent < 1 ? "under 1 s" : duration(spent)));
  return card(
    "Where the time went",
    bar(
      parts.map(([, spent, tone]) => [spent / total, tone]),
      { "aria-hidden": "true" },
    ),
    el("p", { class: "row" }, parts.filter(([, spent]) => spent).map(label)),
    xla && muted(`XLA compiled ${plural(xla.compilations, "graph")}.`),
    fallbacks.length > 0 && muted(`Run on the CPU instead of the device: ${fallbacks.join(", ")}.`),
  );
}

function workers({ device, num_workers: amount, devices_per_worker: devices, strategy }) {
  const each = devices > 1 ? ` of ${devices} devices` : "";
  return (
    device && [`${plural(amount, "worker")}${each} on ${device}`, strategy?.toUpperCase()].filter(Boolean).join(", ")
  );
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
  const why = reason ? stopped(sentence(reason)) : outcome === "hit" && "Sources, code and arguments are unchanged.";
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

function joins(all) {
  const row = ({ source, rows, unmatched, unmatched_share: share }) => [
    `${number(100 * share, 3)}%`,
    outOf(unmatched, rows),
    el("code", {}, source),
  ];
  return all?.length > 0 && card("Joins", table(["With no match", "Rows", "Table"], all.map(row)));
}

function prediction(result) {
  return result && card(`${plural(result.rows, "prediction")}`, copyable(result.predictions_uri));
}

/** The sections for a task, as `keepShowing` takes them. */
export function sectionsOf(task) {
  const { kind, progress, result } = task;
  if (kind === "check") return [[dataCheck, task.check]];
  if (["promote", "rollback"].includes(kind)) {
    const { move, decision, rejection } = task;
    const models = decision && { candidate: withLinks(decision.candidate), champion: withLinks(decision.champion) };
    const linked = { move: withLinks(move), decision: decision && { ...decision, ...models } };
    return [[aliasMove, { result, ...linked, comparison: task.comparison, rejection }, withLinks(inUseNow(task))]];
  }
  const { overlays, choice, sweep, changes } = comparison(task);
  const at = progress ?? {};
  const uris = [
    ["Dataset", result?.dataset_uri ?? at.dataset_uri],
    ["Fitted state", result?.state_uri],
    ["Checkpoint", ["evaluate", "predict"].includes(kind) ? (result?.checkpoint_uri ?? at.checkpoint) : null],
    ["Baseline", result?.baseline?.checkpoint_uri],
    ["Report", result?.report_uri],
    ["Run", result?.run_uri ?? at.run_uri],
    ["Artifacts", result?.artifacts_uri ?? at.artifacts_uri],
    ["Ray job", at.job_id],
    ["DAG bundle", task.facts?.bundle_version],
  ];
  const own = {
    preprocess: [
      [cache, result, at.cache_reason, at.reused, at.total],
      [joins, result?.joins],
      sweep,
      changes,
      [columns, task.data],
    ],
    train:
      result && !progress
        ? [[earlierRun, result], sweep, changes]
        : [
            [xlaWarning, at.xla?.warning],
            [
              curves,
              { curves: at.curves, marks: at.marks, curves_omitted: at.curves_omitted, failed_step: at.failed_step },
              overlays,
            ],
            choice,
            sweep,
            changes,
            [checkpoints, at.checkpoints, at.checkpoint_uri, at.monitor],
            [timeSpent, at.seconds, at.xla],
          ],
    evaluate: [[evaluation, result], [slices, result], sweep, changes],
    predict: [[prediction, result], [joins, result?.joins], sweep, changes],
  };
  return [[restarts, at.restarts], ...own[kind], [details, workers(at), uris]];
}
