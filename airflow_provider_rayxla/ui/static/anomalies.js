// What a data check found: each flagged file, with the two distributions of each flagged column drawn together.

import { bar, card, copyable, el, muted, swatch } from "./dom.js";
import { count, number } from "./format.js";

const SIDES = [
  ["before", "Earlier files", "part-0"],
  ["now", "This file", "other-6"],
];

const percent = (share) => `${number(100 * share, 3)}%`;

function distributions({ column, bars }) {
  const longest = Math.max(...bars.flatMap(({ before, now }) => [before, now]));
  const line = (one) => [
    el("dt", {}, one.label),
    el(
      "dd",
      {},
      SIDES.map(([side, name, tone]) => [
        bar([[one[side] / longest, tone]], { role: "img", "aria-label": `${name}: ${percent(one[side])}` }),
        el("span", { class: "key" }, percent(one[side])),
      ]),
    ),
  ];
  const key = SIDES.map(([, name, tone]) => el("span", { class: "key" }, swatch(tone), name));
  return el(
    "figure",
    { class: "stack", "aria-label": `Distribution of ${column}` },
    el("figcaption", { class: "row" }, column, key),
    el("dl", { class: "bins" }, bars.map(line)),
  );
}

function flaggedFile(id, anomalies, charts) {
  return card(
    anomalies[0].source,
    anomalies.map(({ reason }) => el("p", {}, reason)),
    el("div", { class: "grid" }, charts.filter((chart) => chart.id === id).map(distributions)),
    el("div", { class: "row" }, muted("If this file is right:"), copyable(`rayxla accept ${id}`)),
  );
}

export function dataCheck(report) {
  if (!report) return null;
  const { summary, anomalies, anomaly_count: total, charts } = report;
  const hidden = total - anomalies.length;
  return el(
    "div",
    { class: "stack" },
    card(null, el("p", {}, summary), hidden > 0 && muted(`The log has ${count(hidden)} more anomalies.`)),
    [...Map.groupBy(anomalies, ({ id }) => id)].map(([id, own]) => flaggedFile(id, own, charts)),
  );
}
