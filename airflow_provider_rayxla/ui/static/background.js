// Values that the page shows when it has them, and never waits for.

import { lookAgain } from "./frame.js";

const kept = new Map();

/** The latest value of `load`, or undefined before the first. It is loaded anew once it is `seconds` old. */
export function latest(key, seconds, load) {
  const entry = kept.get(key) ?? kept.set(key, { at: -Infinity }).get(key);
  if (!entry.loading && performance.now() - entry.at > 1000 * seconds) {
    entry.loading = true;
    const settle = (value) => {
      const changed = JSON.stringify(value) !== JSON.stringify(entry.value);
      Object.assign(entry, { value, loading: false, at: performance.now() });
      if (changed) lookAgain();
    };
    // The user may lack the permission to read this value. The rest of the page is still shown.
    load().then(settle, () => settle(entry.value ?? null));
  }
  return entry.value;
}
