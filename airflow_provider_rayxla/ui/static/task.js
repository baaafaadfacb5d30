// One task instance, and what its operator has put in XCom.

import { get, list, path } from "./api.js";

const KEYS = {
  progress: "rayxla_progress",
  error: "rayxla_error",
  comparison: "rayxla_comparison",
  rejection: "rejection",
  result: "return_value",
  // Stands in for the result under do_xcom_push=False.
  shown: "rayxla_result",
};

// A kind is told by its operator or, for a subclass and a task that needed no job, by keys of its result.
const KINDS = {
  preprocess: ["RayPreprocessOperator", "rows_by_split", "files_reused"],
  train: ["RayXLATrainOperator", "last_checkpoint_uri", "run_uri"],
  evaluate: ["RayXLAEvaluateOperator", "checkpoint_uri", "split", "job_id"],
  predict: ["RayXLAPredictOperator", "predictions_uri", "job_id"],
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

export class Task {
  #values = new Map();

  constructor(query) {
    const [dag, run, task] = ["dag", "run", "task"].map((name) => query.get(name) ?? "");
    // Airflow leaves its placeholder in the address of a task that is not mapped.
    this.index = /^\d+$/.test(query.get("map")) ? Number(query.get("map")) : -1;
    this.path = path("dags", dag, "dagRuns", run, "taskInstances", task);
    this.page = `${path("dags", dag, "runs", run, "tasks", task)}${this.index < 0 ? "" : `/mapped/${this.index}`}`;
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
    // The state first: what is read after it is then never older than it.
    const instance = await get(this.index < 0 ? this.path : `${this.path}/${this.index}`);
    if (!instance) return null;
    const { items } = await list(`${this.path}/xcomEntries`, "xcom_entries", { map_index: this.index }, 300);
    const entries = new Map(items.map((entry) => [entry.key, entry]));
    const found = { instance, page: this.page, elsewhere: false };
    const read = async (name, type = "object") => {
      const value = await this.#value(entries.get(KEYS[name]));
      // A custom XCom backend leaves only a reference in the database.
      found.elsewhere ||= typeof value !== type && value !== null;
      found[name] = typeof value === type ? value : null;
    };
    await Promise.all([read("progress"), read("error")]);
    found.kind = kindOf(instance.operator, entries, found.progress);
    if (found.kind) {
      await Promise.all([read("result"), read("shown"), read("comparison", "string"), read("rejection", "string")]);
      found.result ??= found.shown;
    }
    found.updatedAt = found.progress?.updated_at;
    return found;
  }
}
