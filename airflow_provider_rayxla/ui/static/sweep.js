// The indexes of a mapped task, side by side.

import { badge, card, el, muted, swatch, table } from "./dom.js";
import { number } from "./format.js";
import { airflowLink, lookAgain } from "./frame.js";
import { hasFailed, isLive } from "./status.js";

const MOST_CURVES = 12;

let order = { by: "index", sign: 1 };

function metricsOf({ result, progress }) {
  const last = Object.entries(progress?.curves ?? {}).filter(([, points]) => points.length);
  return result?.metrics ?? Object.fromEntries(last.map(([name, points]) => [name, points.at(-1)[1]]));
}

const prefixed = (prefix, values) => Object.entries(values ?? {}).map(([name, value]) => [`${prefix} ${name}`, value]);

/** A cell without a value comes last, whichever way the table is sorted. */
function compare(one, other) {
  const [a, b] = [one, other].map(({ cells }) => cells[order.by] ?? null);
  if (a === null || b === null) return (a === null) - (b === null);
  const numeric = [a, b].every((value) => value !== "" && Number.isFinite(Number(value)));
  return order.sign * (numeric ? a - b : String(a).localeCompare(String(b), undefined, { numeric: true }));
}

/** Plain data for `sweep`, and the curves of its first rows. */
export function describeSweep(own, { tasks, more }) {
  const rows = tasks.map((loaded) => {
    const task = loaded.instance.map_index === own.instance.map_index ? own : loaded;
    const { map_index: index, rendered_map_index: name, state } = task.instance;
    const cells = Object.fromEntries([
      ...prefixed("argument", task.facts?.arguments),
      ...prefixed("metric", metricsOf(task)),
    ]);
    const tone = state === "success" ? "good" : hasFailed(task.instance) ? "bad" : isLive(task.instance) ? "live" : "";
    return {
      task,
      label: name ?? String(index),
      tab: task.tab,
      tone,
      own: task === own,
      cells: { index, state, ...cells },
    };
  });
  const planned = rows.filter(({ task }) => task.facts);
  const differs = (key) => planned.some(({ cells }) => cells[key] !== planned[0].cells[key]);
  const keys = [...new Set(rows.flatMap(({ cells }) => Object.keys(cells)))];
  const columns = [
    ...keys.filter((key) => key.startsWith("argument ") && differs(key)),
    ...keys.filter((key) => key.startsWith("metric ")),
  ];
  rows.sort(compare);
  const drawn = rows.filter((row) => !row.own && row.task.progress?.curves).slice(0, MOST_CURVES);
  const colour = (row) => (row.own ? "live" : drawn.includes(row) ? `other-${drawn.indexOf(row)}` : null);
  const shown = rows.map(({ task, cells, ...row }, at) => {
    const kept = ["state", ...columns].map((key) => cells[key]);
    return { ...row, colour: task.progress?.curves && colour(rows[at]), cells: kept };
  });
  return {
    table: { columns, rows: shown, order, more },
    overlays: drawn.map((row) => ({
      label: `Index ${row.label}`,
      tone: colour(row),
      curves: row.task.progress.curves,
    })),
  };
}

export function sweep({ columns, rows, order: { by, sign }, more }) {
  const heading = (key, name) => {
    const click = () => {
      order = { by: key, sign: key === by ? -sign : 1 };
      lookAgain();
    };
    const arrow =
      key === by &&
      el("span", { role: "img", "aria-label": sign > 0 ? "ascending" : "descending" }, sign > 0 ? " ▲" : " ▼");
    return el("button", { type: "button", class: "sort", click }, name, arrow);
  };
  const cell = (value, at) => {
    if (value === undefined) return "–";
    return columns[at].startsWith("metric ")
      ? number(value)
      : el("code", { class: "short", title: String(value) }, String(value));
  };
  const line = ({ label, tab, tone, own, colour, cells: [state, ...cells] }) => [
    [colour && swatch(colour), own ? el("b", {}, `${label} (this one)`) : airflowLink(tab, label)],
    badge((state ?? "no state").replaceAll("_", " "), tone),
    ...cells.map(cell),
  ];
  const headings = [
    heading("index", "Index"),
    heading("state", "State"),
    ...columns.map((key) => heading(key, key.replace(/^\w+ /, ""))),
  ];
  return card(
    "All indexes",
    table(headings, rows.map(line)),
    more && muted(`These are the first ${rows.length}.`),
  );
}
