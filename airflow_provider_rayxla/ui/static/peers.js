// The task instances that one is compared with: the champion's, earlier runs', and the other indexes of a mapped task.

import { histories } from "./aliases.js";
import { get, list, path } from "./api.js";
import { latest } from "./background.js";
import { caveatOf, contentOf, isSameTry, loadTask, originOf, shownFor } from "./origins.js";
import { tabOf } from "./task.js";

const EARLIER_RUNS = 5;
const MOST_INDEXES = 100;
const AT_ONCE = 3;
const ALIAS_EVENTS = 5;
const LIST_SECONDS = 30;
const LIVE_SECONDS = 10;
const ORIGIN = { train: "trained_by", evaluate: "evaluated_by", preprocess: "prepared_by" };

const refOf = ({ dag_id, dag_run_id: run_id, task_id, map_index }) => ({ dag_id, run_id, task_id, map_index });

/** This task in the latest DAG runs, and in the latest one where it succeeded even if that is older. */
async function earlierRuns({ dag_id, task_id, map_index, run_after, dag_run_id }) {
  const where = path("dags", dag_id, "dagRuns", "~", "taskInstances");
  const query = { task_id, map_index, run_after_lte: run_after, order_by: "-run_after", limit: EARLIER_RUNS + 1 };
  const pages = await Promise.all(["success", "failed"].map((state) => get(where, { ...query, state })));
  const [good, bad] = pages.map((page) => (page?.task_instances ?? []).filter((one) => one.dag_run_id !== dag_run_id));
  const newest = [...good, ...bad].sort((one, other) => Date.parse(other.run_after) - Date.parse(one.run_after));
  return newest
    .filter((one, index) => index < EARLIER_RUNS || one === good[0])
    .map((one) => ({
      id: tabOf(refOf(one)),
      ref: refOf(one),
      instance: { id: one.id, state: one.state, try_number: one.try_number, start_date: one.start_date },
      label: `${one.dag_run_id}${one.state === "failed" ? " (failed)" : ""}`,
      usual: one === good[0],
    }));
}

/** The champions of the aliases that this task recently supplied a model to, or that it reads. */
async function champions(instance, key, followed) {
  const isOurs = (ref) => ref?.dag_id === instance.dag_id && ref.task_id === instance.task_id;
  return (await histories(() => ALIAS_EVENTS))
    .filter(({ current }) => current?.[key])
    .filter(
      ({ model, name, versions }) =>
        followed.includes(`${model}@${name}`) || versions.some((entry) => isOurs(entry[key])),
    )
    .map(({ model, name, current }) => {
      const label = `Champion of ${model}@${name}`;
      return { id: label, ref: originOf(current, key), label, usual: true, version: current, key };
    });
}

/** The tasks to compare with that are loaded so far. The `usual` ones are shown by default. */
export function candidates({ instance, kind, facts }) {
  const followed = facts?.aliases ?? [];
  const earlier = latest("earlier", LIST_SECONDS, () => earlierRuns(instance)) ?? [];
  const all = ORIGIN[kind] && latest("champions", LIST_SECONDS, () => champions(instance, ORIGIN[kind], followed));
  // A task is a champion's only in the try that made it. After a Clear it is compared with its own earlier self.
  const made = (ref, one) => (champion) => tabOf(champion.ref) === tabOf(ref) && isSameTry(champion.ref, one);
  const others = (all || []).filter((champion) => !made(refOf(instance), instance)(champion));
  const runs = earlier.map((run) => {
    const titles = others.filter(made(run.ref, run.instance));
    return { ...run, ...titles[0], id: run.id, label: [run, ...titles].map(({ label }) => label).join(", ") };
  });
  return [...runs, ...others.filter((champion) => !earlier.some((run) => made(run.ref, run.instance)(champion)))];
}

/** What a peer has to compare. Null if that is gone, and undefined while it loads. */
export function contentOfPeer({ ref, instance, version, key }) {
  if (!version) return contentOf(ref);
  // An earlier run that made the champion has a little more than its snapshot, for as long as it is not cleared.
  const live = instance && contentOf(ref);
  return live && isSameTry(ref, live.instance) ? live : shownFor(version, key);
}

export const linkToPeer = ({ ref, version }) => ({ name: "Open it", tab: tabOf(ref), caveat: version && caveatOf(ref) });

const finished = new Map();

async function loadIndexes({ dag_id, dag_run_id, task_id }) {
  const where = path("dags", dag_id, "dagRuns", dag_run_id, "taskInstances", task_id, "listMapped");
  const { items, more } = await list(where, "task_instances", {}, MOST_INDEXES);
  const one = async (instance) => {
    const key = JSON.stringify([instance.map_index, instance.state, instance.end_date]);
    const task = finished.get(key) ?? (await loadTask(refOf(instance)));
    if (["success", "failed", "skipped"].includes(instance.state)) finished.set(key, task);
    return task;
  };
  const loaded = [];
  // A few at a time, or they would take all of the browser's connections from the task that is shown.
  for (let at = 0; at < items.length; at += AT_ONCE)
    loaded.push(...(await Promise.all(items.slice(at, at + AT_ONCE).map(one))));
  return { tasks: loaded.filter(Boolean), more };
}

export const indexes = ({ instance }) =>
  instance.map_index >= 0 ? latest("indexes", LIVE_SECONDS, () => loadIndexes(instance)) : null;

/** The version in use of the alias that a task moved. Undefined if that alias is not known, or not yet. */
export function inUseNow({ instance, move, decision }) {
  // A task of format 1 does not say which alias it moved.
  const { model_name: model, alias } = move ?? decision ?? instance.rendered_fields ?? {};
  const find = async () => {
    const history = (await histories(() => ALIAS_EVENTS, `${model}/${alias}`)).find(({ name }) => name === alias);
    return history?.current ?? null;
  };
  return model && alias ? latest(`${model}@${alias} after ${instance.end_date}`, LIVE_SECONDS, find) : undefined;
}
