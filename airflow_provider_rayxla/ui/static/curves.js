// A training run's curves, with those of other runs laid over them.

import { chart } from "./chart.js";
import { el } from "./dom.js";
import { count, plural } from "./format.js";

export function curves({ curves: series, marks: own, curves_omitted: omitted, failed_step: failed }, overlays) {
  const drawable = Object.entries(series ?? {}).filter(([, points]) => points.length);
  if (!drawable.length) return null;
  drawable.sort(([one], [other]) => (other === "loss") - (one === "loss") || one.localeCompare(other));
  const marks = { ...own, failures: failed ? [failed] : [] };
  const othersOf = (name) =>
    overlays
      .map(({ label, tone, curves: theirs }) => ({ label, tone, points: theirs?.[name] }))
      .filter(({ points }) => points?.length);
  const lines = drawable.flatMap(([name, points]) => [points, ...othersOf(name).map((other) => other.points)]);
  const steps = [...lines.flatMap((points) => [points[0][0], points.at(-1)[0]]), ...Object.values(marks).flat()];
  const options = { unit: "step", span: [Math.min(...steps), Math.max(...steps)], marks };
  const key = (tone, sign, text) => el("span", { class: tone }, el("b", {}, sign), ` ${text}`);
  return [
    el(
      "div",
      { class: "grid" },
      drawable.map(([name, points]) => chart(name, points, { ...options, others: othersOf(name) })),
    ),
    el(
      "p",
      { class: "row key" },
      overlays.length > 0 && key("live", "━", "this run"),
      marks.checkpoints?.length > 0 && key("good", "▲", "checkpoint"),
      marks.resumes?.length > 0 && key("warn", "┆", `resumed at step ${marks.resumes.slice(-5).map(count).join(", ")}`),
      failed && key("bad", "│", `failed in step ${count(failed)}`),
      drawable.some(([, points]) => points.some(([, value]) => value === null)) && key("bad", "●", "not finite"),
      omitted > 0 && el("span", {}, `${plural(omitted, "more metric")} in the run's history in the store`),
    ),
  ];
}
