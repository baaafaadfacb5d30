// The tasks that a version of an alias comes from. They may have run again since, or be gone.

import { epoch, get, path } from "./api.js";
import { latest } from "./background.js";
import { el } from "./dom.js";
import { airflowLink } from "./frame.js";
import { instancePath, tabOf, Task } from "./task.js";

const ORIGINS = { trained_by: "Training", evaluated_by: "Evaluation", prepared_by: "Dataset" };
const STATE_SECONDS = 30;

/** The task under `key`, with the time of the version that names it. */
export const originOf = (entry, key) => ({ ...entry[key], named_at: entry.created_at ?? Infinity });

/**
 * Whether the task instance is still the try that `ref` names. Versions of earlier releases have only the try's number,
 * which starts again from 1 in a run that was deleted and made again.
 */
export const isSameTry = (ref, instance) =>
  Boolean(instance?.state) &&
  (ref.instance_id
    ? instance.id === ref.instance_id
    : instance.try_number === ref.try_number && epoch(instance.start_date) <= ref.named_at);

/** What a link to the task must add: nothing, or why the task no longer shows this model. */
export function caveatOf(ref) {
  const instance = latest(`state of ${tabOf(ref)}`, STATE_SECONDS, () => get(instancePath(ref)));
  if (instance === undefined) return "not checked yet";
  if (instance === null) return "deleted, or hidden from you";
  return isSameTry(ref, instance) ? null : "has run again since";
}

/** The entry with `links`, which is plain data for `origins`. */
export const withLinks = (entry) =>
  entry && {
    ...entry,
    links: Object.entries(ORIGINS)
      .filter(([key]) => entry[key]?.dag_id)
      .map(([key, name]) => ({ name, tab: tabOf(entry[key]), caveat: caveatOf(originOf(entry, key)) })),
  };

export const taskLink = ({ name, tab, caveat }) => airflowLink(tab, caveat ? `${name} (${caveat})` : name);

export const origins = (entry) => entry?.links?.length > 0 && el("span", { class: "links" }, entry.links.map(taskLink));

async function loadSnapshot({ model_name: model, alias, airflow: mover, snapshot_uri: uri }) {
  const wanted = `rayxla://snapshots/${model}/${alias}`;
  const assets = await get("assets", { uri_pattern: wanted, only_active: false, order_by: "uri" });
  const asset = assets?.assets.find((one) => one.uri === wanted);
  const source = { source_dag_id: mover.dag_id, source_run_id: mover.run_id, source_task_id: mover.task_id };
  const query = { ...source, source_map_index: mover.map_index, order_by: "-timestamp", limit: 5 };
  const found = asset && (await get(path("assets", "events"), { ...query, asset_id: asset.id }));
  return found?.asset_events.map(({ extra }) => extra).find((extra) => extra.snapshot_uri === uri) ?? null;
}

/**
 * What the task under `key` showed for this version: from the snapshot of its promotion, or else from the task itself
 * if that has not run again. Null if neither has it, and undefined while it loads.
 */
export function shownFor(entry, key) {
  const uri = entry.snapshot_uri;
  const snapshot = uri ? latest(`${uri} at ${entry.created_at}`, 600, () => loadSnapshot(entry)) : null;
  if (snapshot === undefined || snapshot?.[key]) return snapshot?.[key];
  const task = entry[key] && contentOf(entry[key]);
  if (!task) return task;
  // A checkpoint lies in the folder of its run, which proves more than the number of a try does.
  const run = key === "trained_by" && task.progress?.run_uri;
  const isOwn = run ? entry.checkpoint_uri.startsWith(`${run}/`) : isSameTry(originOf(entry, key), task.instance);
  return isOwn ? task : null;
}

const tasks = new Map();

export const loadTask = (ref) => (tasks.get(tabOf(ref)) ?? tasks.set(tabOf(ref), new Task(ref)).get(tabOf(ref))).load();

/** What another task's own tab would show now. It is null if that task is gone, and undefined while it loads. */
export const contentOf = (ref) => latest(tabOf(ref), STATE_SECONDS, () => loadTask(ref));
