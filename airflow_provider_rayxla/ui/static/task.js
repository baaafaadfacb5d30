// One task instance, and what its operator has put in XCom.

import { get, list, path } from "./api.js";

const KEYS = {
  progress: "rayxla_progress",
  error: "rayxla_error",
  comparison: "rayxla_comparison",
  rejection: "rejection",
  move: "rayxla_move",
  decision: "rayxla_decision",
  facts: "rayxla_facts",
  data: "rayxla_data",
  check: "rayxla_check",
  result: "return_value",
  // Stands in for the result under do_xcom_push=False.
  shown: "rayxla_result",
};

// A task's kind is recognized by its operator's name. For a subclass, or a task that needed no job, it is
// recognized by the keys of its result.
const KINDS = {
  preprocess: ["RayPreprocessOperator", "rows_by_split", "files_reused"],
  train: ["RayXLATrainOperator", "last_checkpoint_uri", "run_uri"],
  evaluate: ["RayXLAEvaluateOperator", "checkpoint_uri", "split", "job_id"],
  predict: ["RayXLAPredictOperator", "predictions_uri", "job_id"],
  check: ["CheckDataOperator", KEYS.check],
  promote: ["PromoteCheckpointOperator", KEYS.comparison],
  rollback: ["RollbackModelOperator", "previous_checkpoint_uri", "version"],
};

function kindOf(operator, entries, progress) {
  const kinds = Object.entries(KINDS);
  const found =
    kinds.find(([kind, [name]]) => name === operator || kind === progress?.kind) ??
    kinds.find(([, [, ...keys]]) => keys.every((key) => entries.has(key)));
  return found?.[0] ?? null;
}

const PAGE = /^dags\/([^/]+)\/runs\/([^/]+)\/tasks\/([^/]+)(?:\/mapped\/(\d+))?\//;

/** The task instance whose page in Airflow has this address, or else the one that the `query` names. */
export function taskAt(address, query) {
  const found = PAGE.exec(address)?.slice(1).map((part) => decodeURIComponent(part ?? ""));
  const [dag_id, run_id, task_id, index] = found ?? ["dag", "run", "task", "map"].map((name) => query.get(name) ?? "");
  return { dag_id, run_id, task_id, map_index: /^\d+$/.test(index) ? Number(index) : -1 };
}

const pageOf = ({ dag_id, run_id, task_id, map_index }) =>
  path("dags", dag_id, "runs", run_id, "tasks", task_id, ...(map_index >= 0 ? ["mapped", map_index] : []));

export const tabOf = (ref) => `${pageOf(ref)}/plugin/rayxla-training`;

const taskPath = (ref) => path("dags", ref.dag_id, "dagRuns", ref.run_id, "taskInstances", ref.task_id);

export const instancePath = (ref) => (ref.map_index < 0 ? taskPath(ref) : `${taskPath(ref)}/${ref.map_index}`);

export class Task {
  #values = new Map();

  constructor(ref) {
    this.ref = ref;
    this.index = ref.map_index;
    this.path = taskPath(ref);
  }

  /** A value is fetched again only when its entry has changed. */
  async #value(entry) {
    if (!entry) return null;
    if (this.#values.get(entry.key)?.timestamp !== entry.timestamp) {
      const found = await get(`${this.path}/xcomEntries/${entry.key}`, { map_index: this.index });
      if (!found) return this.#values.get(entry.key)?.value ?? null;
      this.#values.set(entry.key, found);
    }
    return this.#values.get(entry.key).value;
  }

  async load() {
    // Read the state before the XCom values, so that they are never older than the state.
    const instance = await get(instancePath(this.ref));
    if (!instance) return null;
    const { items } = await list(`${this.path}/xcomEntries`, "xcom_entries", { map_index: this.index }, 300);
    const entries = new Map(items.map((entry) => [entry.key, entry]));
    const found = { instance, page: pageOf(this.ref), tab: tabOf(this.ref), elsewhere: false };
    const read = async (name, type = "object") => {
      const value = await this.#value(entries.get(KEYS[name]));
      // A custom XCom backend leaves only a reference in the database.
      found.elsewhere ||= typeof value !== type && value !== null;
      found[name] = typeof value === type ? value : null;
    };
    await Promise.all([read("progress"), read("error")]);
    found.kind = kindOf(instance.operator, entries, found.progress);
    if (found.kind) {
      const objects = ["result", "shown", "move", "decision", "facts", "data", "check"].map((name) => read(name));
      await Promise.all([...objects, read("comparison", "string"), read("rejection", "string")]);
      found.result ??= found.shown;
    }
    found.updatedAt = found.progress?.updated_at;
    return found;
  }
}
