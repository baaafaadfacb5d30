// Values that the page shows when it has them, and never waits for.

import { Refused } from "./api.js";
import { el, notice } from "./dom.js";
import { lookAgain } from "./frame.js";

const RETRY_SECONDS = 5;

const kept = new Map();
// Why the values that were asked for since the last call of `gaps` could not be loaded.
let problems = new Set();
let refresh = null;

function show() {
  refresh = null;
  lookAgain();
}

/**
 * The latest value of `load`: undefined before the first, and null if the user may not read it.
 * It is loaded anew once it is `seconds` old.
 */
export function latest(key, seconds, load) {
  const entry = kept.get(key) ?? kept.set(key, { at: -Infinity, problem: null }).get(key);
  if (!entry.loading && performance.now() - entry.at > 1000 * (entry.problem ? RETRY_SECONDS : seconds)) {
    entry.loading = true;
    const settle = (value, problem = null) => {
      const changed = JSON.stringify(value) !== JSON.stringify(entry.value) || problem !== entry.problem;
      Object.assign(entry, { value, problem, loading: false, at: performance.now() });
      // Values often arrive together, and one refresh shows them all.
      if (changed) refresh ??= setTimeout(show, 100);
    };
    load().then(settle, (error) => (error instanceof Refused ? settle(null) : settle(entry.value, error.message)));
  }
  if (entry.problem) problems.add(entry.problem);
  return entry.value;
}

const incomplete = (causes) =>
  causes.length > 0 &&
  notice(
    "warn",
    "Other runs and versions cannot be loaded",
    el("p", {}, `${causes.join(". ")}. What is said of them is missing or out of date, until Airflow answers again.`),
  );

/** A section that says so if some value could not be loaded. Call it after all calls of `latest`. */
export function gaps() {
  const causes = [...problems];
  problems = new Set();
  return [incomplete, causes];
}
