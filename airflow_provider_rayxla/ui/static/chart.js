// A line chart in SVG, whose caption reads out the point under the pointer or the arrow keys.

import { el, svg, swatch } from "./dom.js";
import { count, number } from "./format.js";

const MARGIN = { left: 52, right: 14, top: 8, bottom: 22 };
const MOST_DOTS = 40;

// The pointer's last position. A live chart is replaced on every update, and the new one gets no pointer event
// until the pointer moves.
let pointer = null;
document.addEventListener("pointermove", (event) => (pointer = event));
document.documentElement.addEventListener("pointerleave", () => (pointer = null));

/** Round values from `low` to `high`, about `wanted` of them. */
function ticks(low, high, wanted, smallest = 0) {
  const rough = (high - low) / wanted;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(smallest, unit * ([1, 2, 5].find((factor) => factor * unit >= rough) ?? 10));
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, index) => (first + index) * step);
}

function range(values) {
  const [low, high] = values.length ? [Math.min(...values), Math.max(...values)] : [0, 0];
  const room = (high - low) * 0.08 || Math.abs(high) * 0.1 || 1;
  return [low - room, high + room];
}

function scales(points, [first, last], { width, height }) {
  const [left, right] = last > first ? [first, last] : [first - 0.5, last + 0.5];
  const [low, high] = range(points.map(([, value]) => value).filter((value) => value !== null));
  const bottom = height - MARGIN.bottom;
  return {
    bottom,
    x: (at) => MARGIN.left + ((at - left) / (right - left)) * (width - MARGIN.left - MARGIN.right),
    y: (value) => (value === null ? MARGIN.top : bottom - ((value - low) / (high - low)) * (bottom - MARGIN.top)),
    across: ticks(left, right, Math.max(2, width / 60), 1),
    up: ticks(low, high, 5),
  };
}

// A value that is not finite breaks the line.
const line = (points, { x, y }) =>
  points
    .map(([at, value], index) =>
      value === null ? "" : `${index && points[index - 1][1] !== null ? "L" : "M"}${x(at)},${y(value)}`,
    )
    .join("");

function overlay({ label, tone, points }, scale) {
  const dots = points.length <= MOST_DOTS ? points.filter(([, value]) => value !== null) : [];
  const dot = ([at, value]) => svg("circle", { cx: scale.x(at), cy: scale.y(value), r: 2 });
  return svg(
    "g",
    { class: `other ${tone}`, "aria-label": label },
    svg("path", { d: line(points, scale) }),
    dots.map(dot),
  );
}

function nearest(offsets) {
  const distances = offsets.map(Math.abs);
  return distances.indexOf(Math.min(...distances));
}

function shapes(points, others, marks, scale, width) {
  const { x, y, bottom, across, up } = scale;
  const upright = (name) => (at) => svg("line", { class: name, x1: x(at), x2: x(at), y1: 0, y2: bottom });
  const dots = points.filter(([, value]) => value === null || points.length <= MOST_DOTS);
  return [
    up.map((value) => [
      svg("line", { class: "rule", x1: MARGIN.left, x2: width - MARGIN.right, y1: y(value), y2: y(value) }),
      svg("text", { x: MARGIN.left - 6, y: y(value) + 4, "text-anchor": "end" }, number(value, 5, 1e6)),
    ]),
    across.map((at) => svg("text", { x: x(at), y: bottom + 19, "text-anchor": "middle" }, count(at))),
    (marks.resumes ?? []).map(upright("resume")),
    (marks.failures ?? []).map(upright("failure")),
    (marks.checkpoints ?? []).map((at) => svg("path", { class: "checkpoint", d: `M${x(at)},${bottom}l4,7h-8z` })),
    others.map((other) => overlay(other, scale)),
    svg("path", { class: "curve", d: line(points, scale) }),
    dots.map(([at, value, tone = ""]) =>
      svg("circle", { class: value === null ? "not-finite" : `dot ${tone}`, cx: x(at), cy: y(value), r: 3 }),
    ),
  ];
}

/**
 * `points` are `[position, value or null, tone]` in order. `span` is the first and last position to show.
 * `others` are `{label, tone, points}`, to draw behind them.
 */
export function chart(name, points, { unit, span, marks = {}, others = [] }) {
  const beside = el("p", { class: "row key" });
  const readout = el("output");
  const canvas = svg("svg", { role: "img", tabindex: 0, "aria-label": `${name} by ${unit}` });
  const cursor = svg("g", { class: "cursor" });
  let scale = null;
  let chosen = null;

  // Every position at which any of the curves has a point, so that all of a longer run can be read too.
  const positions = [...new Set([points, ...others.map((other) => other.points)].flat().map(([at]) => at))];
  positions.sort((one, other) => one - other);
  const lastOwn = positions.indexOf(points.at(-1)[0]);

  /** Each curve is read at its nearest point, and says where that is if it differs from the one in the caption. */
  function choose(index) {
    chosen = index === null ? null : Math.max(0, Math.min(positions.length - 1, index));
    const position = positions[chosen ?? lastOwn];
    const pointOf = (own) => own[nearest(own.map(([at]) => at - position))];
    const place = (at) => el("span", { class: "muted" }, ` at ${unit} ${count(at)}`);
    const [at, value] = pointOf(points);
    readout.replaceChildren(el("b", {}, number(value)), place(at));
    const theirs = ({ label, tone, points: own }) => {
      const [where, found] = pointOf(own);
      return el("span", { title: label }, swatch(tone), number(found), where !== at && place(where));
    };
    beside.replaceChildren(...others.map(theirs));
    cursor.replaceChildren();
    if (chosen === null || !scale) return;
    cursor.append(
      svg("line", { x1: scale.x(position), x2: scale.x(position), y1: 0, y2: scale.bottom }),
      svg("circle", { cx: scale.x(at), cy: scale.y(value), r: 4 }),
    );
  }

  function follow(event) {
    if (!scale) return;
    const offset = event.clientX - canvas.getBoundingClientRect().left;
    choose(nearest(positions.map((at) => scale.x(at) - offset)));
  }

  canvas.addEventListener("pointermove", follow);
  canvas.addEventListener("pointerleave", () => choose(null));
  canvas.addEventListener("blur", () => choose(null));
  canvas.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    if (!move) return;
    event.preventDefault();
    choose((chosen ?? lastOwn) + move);
  });
  const sizes = new ResizeObserver(([{ contentRect }]) => {
    if (!canvas.isConnected) return sizes.disconnect();
    scale = scales([...points, ...others.flatMap((other) => other.points)], span, contentRect);
    canvas.replaceChildren(svg("g", {}, shapes(points, others, marks, scale, contentRect.width)), cursor);
    if (pointer && canvas.contains(document.elementFromPoint(pointer.clientX, pointer.clientY))) follow(pointer);
  });
  const holder = el("div", {}, canvas);
  sizes.observe(holder);
  choose(null);
  const caption = el("figcaption", {}, el("span", { class: "name", title: name }, name), readout);
  return el("figure", { class: "card chart" }, caption, holder, others.length > 0 && beside);
}
