// The Models page: each alias with the version in use, and its history.

import { histories } from "./aliases.js";
import { path } from "./api.js";
import { gaps as unanswered } from "./background.js";
import { chart } from "./chart.js";
import { curves } from "./curves.js";
import { badge, card, copyable, el, facts, metrics, muted, notice, table } from "./dom.js";
import { moment, number } from "./format.js";
import { airflowLink, keepShowing, lookAgain } from "./frame.js";
import { origins, shownFor, withLinks } from "./origins.js";
import { LIFT } from "./versions.js";

const REFRESH_SECONDS = 30;
const OUTDATED_SECONDS = 10;
const REUSE_SECONDS = 5;
const PAGE_EVENTS = 100;
const FIRST_ROWS = 5;

const EMPTY = "No model has been promoted by a DAG that you may see. PromoteCheckpointOperator puts one here.";
const SOURCE = "Drawn from the asset events that you may see. “rayxla models” lists what the store itself holds.";
const WITHHELD =
  "Airflow does not give out an asset event while a run that it triggered has not started. “rayxla models” lists all.";

// By asset id: how many rows the user has asked to see.
const rowsWanted = new Map();
const rowsOf = (id) => rowsWanted.get(id) ?? FIRST_ROWS;

function runLink(task) {
  if (!task?.dag_id) return null;
  return airflowLink(path("dags", task.dag_id, "runs", task.run_id), `${task.dag_id} / ${task.run_id}`);
}

const isRollback = (entry) => entry.action === "rollback";

function plot(versions) {
  const { metric, metric_mode: mode } = versions[0];
  // If the store was deleted and created again, its version numbers start again from 1.
  const restart = versions.findIndex((entry, index) => index && entry.version >= versions[index - 1].version);
  const latest = versions.slice(0, restart < 0 ? undefined : restart);
  const measured = latest.filter((entry) => typeof entry.metrics?.[metric] === "number").toReversed();
  const points = measured.map((entry) => [entry.version, entry.metrics[metric], isRollback(entry) ? "warn" : ""]);
  if (!points.length) return null;
  const name = `${metric}, ${mode === "max" ? "higher" : "lower"} is better`;
  return chart(name, points, { unit: "version", span: [points[0][0], points.at(-1)[0]] });
}

function inUse(current, versions) {
  const details = facts([
    ["Since", moment(current.created_at)],
    ["Checkpoint", copyable(current.checkpoint_uri)],
    ["From", origins(current)],
    ["DAG bundle", copyable(current.trained_by?.bundle_version)],
    ["Measured on", copyable(current.dataset_uri)],
    ["Split", current.split],
  ]);
  const numbers = el("div", { class: "stack" }, metrics(current.metrics), details);
  return el("div", { class: "grid for-uris" }, numbers, plot(versions));
}

function alias({ id, name, current, versions, gaps, outdated, rows, more, trained }) {
  const click = () => {
    rowsWanted.set(id, rows + PAGE_EVENTS);
    lookAgain();
  };
  const row = (entry) => [
    String(entry.version),
    isRollback(entry)
      ? badge(entry.returned_to ? `rollback to version ${entry.returned_to}` : "rollback", "warn")
      : "promotion",
    moment(entry.created_at),
    `${entry.metric} ${number(entry.metrics?.[entry.metric])}`,
    origins(entry),
    runLink(entry.airflow),
    copyable(entry.checkpoint_uri),
  ];
  const version = current && badge(`version ${current.version}`, "good");
  const hold = current?.hold && badge("on hold: nothing is promoted", "warn");
  const missing = outdated ? "The version in use cannot be shown" : "Some older versions cannot be shown";
  return card(
    null,
    el("div", { class: "row" }, el("h2", {}, `@${name}`), version, hold, hold && el("span", { class: "muted" }, LIFT)),
    gaps > 0 && notice("warn", missing, el("p", {}, WITHHELD)),
    current && inUse(current, versions),
    trained && [el("h3", {}, `The training of version ${current.version}`), curves({ curves: trained }, [])],
    table(["Version", "Change", "When", "Metric", "From", "Moved by", "Checkpoint"], versions.slice(0, rows).map(row)),
    (more || versions.length > rows) && el("p", {}, el("button", { type: "button", click }, "Show older versions")),
  );
}

const model = (name, aliases) => [el("h1", {}, name), ...aliases.map(alias)];

/** A history with what only other requests can tell: the state of the linked tasks, and the champion's loss. */
function completed(history) {
  const [rows, { current, versions }] = [rowsOf(history.id), history];
  const loss = current && shownFor(current, "trained_by")?.progress?.curves?.loss;
  const linked = versions.map((entry, index) => (index < rows ? withLinks(entry) : entry));
  return { ...history, rows, current: withLinks(current), versions: linked, trained: loss?.length > 0 && { loss } };
}

// Each task whose state arrives redraws the page, which need not ask for the histories again so soon.
let found = { at: -Infinity };

keepShowing(async () => {
  const wanted = JSON.stringify([...rowsWanted]);
  if (performance.now() - found.at > 1000 * REUSE_SECONDS || found.wanted !== wanted)
    found = { all: await histories((id) => Math.max(PAGE_EVENTS, rowsOf(id))), wanted, at: performance.now() };
  const models = [...Map.groupBy(found.all.map(completed), (history) => history.model)];
  const sections = [unanswered(), ...models.map((entry) => [model, ...entry]), [muted, models.length ? SOURCE : EMPTY]];
  return { sections, seconds: found.all.some(({ outdated }) => outdated) ? OUTDATED_SECONDS : REFRESH_SECONDS };
});
