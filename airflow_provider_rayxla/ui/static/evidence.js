// An evaluation's metrics with their intervals and slices, and the comparisons by which a promotion decided.

import { badge, card, copyable, el, facts, muted, table } from "./dom.js";
import { count, number, plural, stopped } from "./format.js";

const signed = (value, digits) => `${value > 0 ? "+" : ""}${number(value, digits)}`;

function withInterval(value, interval, format = number) {
  if (value === undefined) return "–";
  const bounds = interval && `${format(interval[0], 4)} to ${format(interval[1], 4)}`;
  return [el("b", {}, format(value, 5)), bounds && el("div", { class: "muted" }, bounds)];
}

/** Whether the whole interval of a difference lies on one side of zero. */
function verdict(interval, mode) {
  if (!interval) return null;
  if (interval[0] <= 0 && interval[1] >= 0) return badge("no clear difference");
  const higher = interval[0] > 0;
  if (!mode) return badge(higher ? "higher" : "lower");
  return higher === (mode === "max") ? badge("better", "good") : badge("worse", "bad");
}

/** The cells for one metric of a summary, which is the whole result or one of its slices. */
function cells(summary, name, { baseline, metric_modes: modes }) {
  const own = withInterval(summary.metrics[name], summary.intervals?.[name]);
  if (!baseline) return [name, own];
  const interval = summary.difference_intervals?.[name];
  return [
    name,
    own,
    withInterval(summary.baseline_metrics?.[name], summary.baseline_intervals?.[name]),
    withInterval(summary.differences?.[name], interval, signed),
    verdict(interval, modes?.[name]),
  ];
}

const headings = ({ baseline }) => (baseline ? ["Metric", "Model", "Baseline", "Difference", ""] : ["Metric", "Model"]);

export function evaluation(result) {
  if (!result) return null;
  if (!result.metrics) return muted("The alias does not exist yet, so there was nothing to evaluate.");
  const rows = Object.keys(result.metrics).map((name) => cells(result, name, result));
  const warnings = [result.warning, result.baseline?.warning && `The baseline: ${result.baseline.warning}`];
  return card(
    `Over ${plural(result.rows, "row")} of the split “${result.split}”`,
    table(headings(result), rows),
    Object.keys(result.intervals ?? {}).length > 0 && muted("Under each value is its 95% interval."),
    result.no_intervals && muted(`There are no intervals: ${stopped(result.no_intervals)}`),
    result.baseline && !result.differences && muted("The two models got different rows, so they are not compared."),
    warnings.map((warning) => warning && el("p", {}, warning)),
  );
}

export function slices(result) {
  if (!result?.slices?.length) return null;
  const rows = result.slices.flatMap((slice) =>
    Object.keys(slice.metrics).map((name, index) => {
      const label = `${slice.column}=${slice.value ?? "null"}`;
      const first = [el("span", { class: "short", title: label }, label), count(slice.rows)];
      return [...(index ? ["", ""] : first), ...cells(slice, name, result)];
    }),
  );
  const more = result.slice_count - result.slices.length;
  return card(
    "Slices, the worst first",
    table(["Slice", "Rows", ...headings(result)], rows),
    more > 0 && muted(`The report has ${plural(more, "more slice")}.`),
  );
}

function outcome({ passed, note }) {
  return [passed ? badge("passed", "good") : badge("failed", "bad"), note && el("div", { class: "muted" }, note)];
}

/** `comparisons` are a promotion's checks. Those of all rows come first, and then the closest calls of the slices. */
export function checks(comparisons, uri) {
  if (!comparisons?.length) return null;
  const deciding = comparisons.find(({ passed }) => !passed) ?? comparisons.findLast(({ rule }) => rule !== "guard");
  const rows = comparisons.map((check) => [
    check.rule,
    check.metric,
    el("span", { class: "short", title: check.slice }, check.slice ?? "all rows"),
    number(check.candidate),
    number(check.against),
    withInterval(check.gain, check.interval, signed),
    signed(check.required),
    check.confidence ? `${number(100 * check.confidence)}%` : "–",
    outcome(check),
  ]);
  const where = deciding?.slice ? ` where ${deciding.slice}` : "";
  return card(
    "Comparisons",
    deciding && el("p", {}, `Decided by ${deciding.rule} on ${deciding.metric}${where}.`),
    table(["Rule", "Metric", "Rows", "Candidate", "Against", "Gain", "Required", "Confidence", ""], rows),
    facts([["All comparisons", copyable(uri)]]),
  );
}
