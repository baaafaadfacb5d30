// Numbers and times as people read them. Each gives null for a value that is not known.

const known = (format) => (value) => (typeof value === "number" ? format(value) : null);

export const count = known((value) => Math.round(value).toLocaleString("en-US"));

export const outOf = (done, total) => (count(done) && total ? `${count(done)} of ${count(total)}` : count(done));

export const plural = (amount, noun) => `${count(amount)} ${noun}${amount === 1 ? "" : "s"}`;

/** A metric. Null stands for NaN and the infinities, which JSON cannot hold. */
export function number(value, digits = 5, exponentFrom = 1e15) {
  if (typeof value !== "number") return "not finite";
  const size = Math.abs(value);
  // Digits before the point are never rounded away.
  const rounded = size >= 10 ** digits && size < exponentFrom ? Math.round(value) : Number(value.toPrecision(digits));
  return size && (size < 1e-3 || size >= exponentFrom) ? rounded.toExponential() : String(rounded);
}

export const duration = known((value) => {
  const seconds = Math.max(0, Math.round(value));
  const minutes = Math.floor(seconds / 60);
  const hours = Math.floor(minutes / 60);
  if (hours >= 24) return `${Math.floor(hours / 24)} d ${hours % 24} h`;
  if (hours) return `${hours} h ${minutes % 60} min`;
  return minutes ? `${minutes} min ${seconds % 60} s` : `${seconds} s`;
});

// The zone is named, because Airflow's page around this one may be set to another than the browser's.
const TIME = { hour: "2-digit", minute: "2-digit", timeZoneName: "short" };
const DATE = { year: "numeric", month: "short", day: "numeric" };

export const moment = known((at) => new Date(at * 1000).toLocaleString(undefined, { ...DATE, ...TIME }));

export const clock = known((at) => new Date(at * 1000).toLocaleTimeString(undefined, TIME));

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** The text with a full stop, unless it has an ending already. */
export const stopped = (text) => (/[.?!]$/.test(text) ? text : `${text}.`);
