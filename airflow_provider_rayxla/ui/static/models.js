// The Models page: the history of each alias, from the asset events that promotions and rollbacks emit.

import { list, pageWithGaps, path } from "./api.js";
import { chart } from "./chart.js";
import { badge, card, copyable, el, facts, muted, notice, table } from "./dom.js";
import { moment, number } from "./format.js";
import { airflowLink, keepShowing } from "./frame.js";
import { metrics } from "./sections.js";

const PREFIX = "rayxla://models/";
const REFRESH_SECONDS = 30;
const OUTDATED_SECONDS = 10;
const PAGE_EVENTS = 100;
const FIRST_ROWS = 5;

const EMPTY = "No model has been promoted by a DAG that you may see. PromoteCheckpointOperator puts one here.";
const SOURCE = "Drawn from the asset events that you may see. “rayxla models” lists what the store itself holds.";
const WITHHELD =
  "Airflow does not give out an asset event while a run that it triggered has not started. “rayxla models” lists all.";

// By asset id: how many rows the user has asked to see, and the events as of the asset's latest one.
const rowsWanted = new Map();
const known = new Map();

async function historyOf(asset) {
  const rows = rowsWanted.get(asset.id) ?? FIRST_ROWS;
  const key = JSON.stringify([asset.last_asset_event, rows]);
  if (known.get(asset.id)?.key !== key || known.get(asset.id).history.gaps) {
    const query = { asset_id: asset.id, order_by: "-timestamp" };
    // Airflow 3.3 answers 500 for any page with an event whose triggered run has no start date.
    const { items, more } = await list("assets/events", "asset_events", query, Math.max(PAGE_EVENTS, rows), pageWithGaps);
    // A retried task announces its version again, and an event made by hand has no version at all.
    const events = items.filter((event) => Number.isInteger(event?.extra?.version) && event.extra.model_name);
    const distinct = new Map(events.map(({ extra }) => [`${extra.version} ${extra.created_at}`, extra]));
    const versions = [...distinct.values()].sort((one, other) => other.created_at - one.created_at);
    const gaps = items.filter((event) => !event).length;
    const outdated = items.slice(0, events.length ? items.indexOf(events[0]) : undefined).includes(null);
    const [model, name] = asset.uri.slice(PREFIX.length).split("/");
    const history = { id: asset.id, model, name, versions, gaps, outdated, rows, more: more || versions.length > rows };
    known.set(asset.id, { key, history });
  }
  return known.get(asset.id).history;
}

function runLink(task) {
  if (!task?.dag_id) return null;
  return airflowLink(path("dags", task.dag_id, "runs", task.run_id), `${task.dag_id} / ${task.run_id}`);
}

const isRollback = (entry) => entry.action === "rollback";

function plot(versions) {
  const { metric, metric_mode: mode } = versions[0];
  // A store that was made anew counts from 1 again.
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
    ["Measured on", copyable(current.dataset_uri)],
    ["Split", current.split],
  ]);
  return el("div", { class: "grid" }, el("div", { class: "stack" }, metrics(current.metrics), details), plot(versions));
}

function alias({ id, name, versions, gaps, outdated, rows, more }) {
  const current = outdated ? null : versions[0];
  const click = () => {
    rowsWanted.set(id, rows + PAGE_EVENTS);
    refresh();
  };
  const row = (entry) => [
    String(entry.version),
    isRollback(entry) ? badge("rollback", "warn") : "promotion",
    moment(entry.created_at),
    `${entry.metric} ${number(entry.metrics?.[entry.metric])}`,
    runLink(entry.airflow),
    copyable(entry.checkpoint_uri),
  ];
  const version = current && badge(`version ${current.version}`, "good");
  const hold = current?.hold && badge("on hold: nothing is promoted", "warn");
  const missing = outdated ? "The version in use cannot be shown" : "Some older versions cannot be shown";
  return card(
    null,
    el("div", { class: "row" }, el("h2", {}, `@${name}`), version, hold),
    gaps > 0 && notice("warn", missing, el("p", {}, WITHHELD)),
    current && inUse(current, versions),
    table(["Version", "Change", "When", "Metric", "Run", "Checkpoint"], versions.slice(0, rows).map(row)),
    more && el("p", {}, el("button", { type: "button", click }, "Show older versions")),
  );
}

const model = (name, histories) => [el("h1", {}, name), ...histories.map(alias)];

const refresh = keepShowing(async () => {
  const query = { uri_pattern: PREFIX, only_active: false, order_by: "name" };
  const assets = (await list("assets", "assets", query)).items.filter(({ uri }) => uri.startsWith(PREFIX));
  const histories = (await Promise.all(assets.map(historyOf))).filter(({ versions, gaps }) => versions.length || gaps);
  const models = [...Map.groupBy(histories, (history) => history.model)];
  const sections = [...models.map((entry) => [model, ...entry]), [muted, models.length ? SOURCE : EMPTY]];
  return { sections, seconds: histories.some(({ outdated }) => outdated) ? OUTDATED_SECONDS : REFRESH_SECONDS };
});
