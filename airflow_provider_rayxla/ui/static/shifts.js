// How far the statistics of a dataset's columns have moved.

const known = (value) => typeof value === "number";

export const missing = ({ values, nulls }) => (values ? nulls / values : 0);

const over = (change, unit) => (change ? Math.abs(change) / unit : 0);

/** The largest of three measures, in each of which 1 is a large shift. */
function size(before, now) {
  if (!before || !now) return Infinity;
  // Cohen's h for the share of nulls, and the move of the mean in standard deviations.
  const nulls = 2 * Math.abs(Math.asin(Math.sqrt(missing(now))) - Math.asin(Math.sqrt(missing(before))));
  const mean =
    known(before.mean) && known(now.mean) ? over(now.mean - before.mean, before.deviation || now.deviation || 0) : 0;
  const moved = Math.abs(now.low - before.low) + Math.abs(now.high - before.high);
  const range = known(before.low) && known(now.low) ? over(moved, before.high - before.low || now.high - now.low) : 0;
  return Math.max(nulls, mean, range);
}

/** `[column, before, now, size]` for each column whose statistics moved, the largest shift first. */
export function shifts(before, now) {
  const [old, own] = [before, now].map((statistics) => new Map(Object.entries(statistics)));
  return [...new Set([...own.keys(), ...old.keys()])]
    .map((name) => [name, old.get(name), own.get(name), size(old.get(name), own.get(name))])
    .filter(([, , , moved]) => moved > 1e-9)
    .sort((one, other) => other[3] - one[3] || 0);
}
