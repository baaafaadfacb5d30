// What changed between two task instances: data, arguments, code and libraries.

import { badge, card, el, folded, muted, table } from "./dom.js";
import { count, number } from "./format.js";
import { missing, shifts } from "./shifts.js";

const FIRST_ROWS = 8;
const LARGE_SHIFT = 0.5;
const NONE = "–";

/** The parts of a task that are compared. */
export const comparable = ({ facts, data, progress }) => ({ facts, data, versions: progress?.versions });

function changed(before, now) {
  const [old, own] = [before, now].map((values) => new Map(Object.entries(values)));
  const names = [...new Set([...own.keys(), ...old.keys()])];
  return names.filter((name) => old.get(name) !== own.get(name)).map((name) => [name, old.get(name), own.get(name)]);
}

const code = (value) => (value === undefined || value === null ? NONE : el("code", {}, String(value)));

function part(title, headings, rows) {
  if (!rows.length) return null;
  const [first, rest] = [rows.slice(0, FIRST_ROWS), rows.slice(FIRST_ROWS)];
  const others = rest.length > 0 && folded(`${count(rest.length)} more`, table(headings, rest));
  return el(
    "div",
    { class: "stack", role: "group", "aria-label": title },
    el("h3", {}, title),
    table(headings, first),
    others,
  );
}

const values = (title, heading, rows) =>
  part(
    title,
    [heading, "Before", "This run"],
    rows.map(([name, old, own]) => [name, code(old), code(own)]),
  );

const percent = (share) => `${number(100 * share, 3)}%`;

function amounts(before, now) {
  const row = ([name, old, own]) => {
    const growth = old > 0 && own >= 0 && ` (${own > old ? "+" : ""}${percent(own / old - 1)})`;
    return [name, count(old) ?? NONE, [count(own) ?? NONE, growth]];
  };
  const rows = changed(before.rows_by_split, now.rows_by_split).map(([split, ...rest]) =>
    row([`Rows in ${split}`, ...rest]),
  );
  if (before.files !== now.files) rows.push(row(["Source files", before.files, now.files]));
  if (before.source_version !== now.source_version)
    rows.push(["Source version", code(before.source_version), code(now.source_version)]);
  return part("Data", ["", "Before", "This run"], rows);
}

const isTime = (type) => /^(timestamp|date)/.test(type ?? "");

/** A raw column of times has its statistics in seconds. */
function optional(value, type) {
  if (typeof value !== "number") return NONE;
  const time = new Date(value * 1000);
  if (!isTime(type) || Number.isNaN(time.getTime())) return number(value, 4);
  return time.toISOString().slice(0, -8).replace("T00:00", "").replace("T", " ");
}

const STATISTICS = {
  Missing: (own) => percent(missing(own)),
  Range: (own, type) =>
    typeof own.low === "number" ? `${optional(own.low, type)} to ${optional(own.high, type)}` : NONE,
  Mean: (own, type) => optional(own.mean, type),
};

const typeOf = (types, name) => (types && Object.hasOwn(types, name) ? types[name] : null);

/** A dataset's own statistics, before and after its transform. */
export function columns(data) {
  const of = (title, statistics, types) =>
    part(
      title,
      ["Column", ...Object.keys(STATISTICS)],
      Object.entries(statistics ?? {}).map(([name, own]) => [
        name,
        ...Object.values(STATISTICS).map((show) => show(own, typeOf(types, name))),
      ]),
    );
  const parts = [of("Raw columns", data?.raw_statistics, data?.raw_types), of("Prepared columns", data?.statistics)];
  return parts.some(Boolean) && card(null, parts);
}

/** A transform may standardize a change away, so the raw columns are compared if both runs have recorded them. */
function shifted(before, now) {
  const isRaw = before.raw_statistics && now.raw_statistics;
  const [old, own] = [before, now].map((data) => (isRaw ? data.raw_statistics : data.statistics));
  const row = ([name, was, is, size]) => {
    const shift = !was ? "new" : !is ? "gone" : Number.isFinite(size) ? number(size, 2) : "was constant";
    const type = isRaw ? typeOf(now.raw_types, name) : null;
    const cell = (show) => [...new Set([was, is].filter(Boolean).map((one) => show(one, type)))].join(" → ");
    return [name, badge(shift, size >= LARGE_SHIFT ? "warn" : ""), ...Object.values(STATISTICS).map(cell)];
  };
  return part(
    `${isRaw ? "Raw columns" : "Columns"}, largest shift first`,
    ["Column", "Shift", ...Object.keys(STATISTICS)],
    shifts(old ?? {}, own ?? {}).map(row),
  );
}

const types = (before, now) =>
  values(
    "Types",
    "Column",
    changed(before, now).filter(([, old, own]) => old && own),
  );

const state = (before, now) => values("Fitted state", "", before === now ? [] : [["Checksum", before, now]]);

function files(before, now) {
  const rows = changed(before.code, now.code).map(([name, old, own]) => [
    name,
    !old ? "new" : !own ? "removed" : "edited",
    "",
  ]);
  const [old, own] = [before.bundle_version, now.bundle_version];
  if (old !== own) rows.unshift(["DAG bundle", [code(old), " → "], code(own)]);
  return part("Code", ["", "Change", ""], rows);
}

// A library that only one of the runs imported has not changed.
const libraries = (before, now) =>
  values(
    "Libraries",
    "",
    changed(before, now).filter(([, old, own]) => old && own),
  );

export function differences(before, now) {
  const aspects = [
    ["rows", ({ data }) => data, amounts],
    ["types", ({ data }) => data?.raw_types, types],
    ["column statistics", ({ data }) => data?.statistics && data, shifted],
    ["fitted state", ({ data }) => data?.state, state],
    ["arguments", ({ facts }) => facts?.arguments, (old, own) => values("Arguments", "", changed(old, own))],
    ["code", ({ facts }) => facts, files],
    ["libraries", ({ versions }) => versions, libraries],
  ].map(([name, pick, build]) => {
    const [old, own] = [pick(before), pick(now)];
    return { name, both: old && own, one: !old !== !own, shown: old && own && build(old, own) };
  });
  const names = (test) =>
    aspects
      .filter(test)
      .map(({ name }) => name)
      .join(", ");
  const [same, unknown] = [names(({ both, shown }) => both && !shown), names(({ one }) => one)];
  return [
    aspects.map(({ shown }) => shown),
    same && muted(`The same: ${same}.`),
    unknown && muted(`Recorded for only one of the two: ${unknown}.`),
  ];
}
