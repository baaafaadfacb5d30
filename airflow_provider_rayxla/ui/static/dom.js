// Building blocks. Every string becomes a text node, so nothing that a job wrote is ever parsed as markup.

import { number } from "./format.js";

const shown = (child) => child !== null && child !== undefined && child !== false && child !== "";

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (shown(value)) node.setAttribute(name, value);
  }
  node.append(...children.flat(Infinity).filter(shown));
  return node;
}

const LONG_NAME = /\S{20,}/;
// Between a separator and the next part of a name, though not inside a number or a time of day.
const JOINT = /(?<=[/_@=])(?=[^/_\s])|(?<=-)(?=\w{6})|(?<=[a-z]\.)(?=[a-z])|(?<=\d)(?=T\d\d:)/;

/** Text in which a long name, such as a URI or a run's id, may wrap at its separators, and not in mid-word. */
const breakable = (child) =>
  typeof child === "string" && LONG_NAME.test(child)
    ? child.split(JOINT).map((part, index) => [index > 0 && document.createElement("wbr"), part])
    : child;

export const el = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, tag === "option" ? children : children.flat(Infinity).map(breakable));

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const muted = (text) => el("p", { class: "muted" }, text);

export const badge = (text, tone = "") => el("span", { class: `badge ${tone}` }, text);

export const swatch = (tone) => el("span", { class: `swatch ${tone}` });

export const folded = (summary, ...content) => el("details", {}, el("summary", {}, summary), content);

export const card = (title, ...content) => el("section", { class: "card" }, title && el("h2", {}, title), content);

export const notice = (tone, title, ...content) =>
  el("section", { class: `notice ${tone}`, role: tone === "bad" ? "alert" : "status" }, el("h2", {}, title), content);

const filled = (pairs) => pairs.filter(([, value]) => shown(value));

/** Large values under small names. Pairs without a value are left out, here and in `facts`. */
export const figures = (pairs) =>
  filled(pairs).length > 0 &&
  el(
    "dl",
    { class: "figures" },
    filled(pairs).map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, value))),
  );

export const metrics = (values) => figures(Object.entries(values ?? {}).map(([name, value]) => [name, number(value)]));

export const facts = (pairs) =>
  filled(pairs).length > 0 &&
  el("dl", { class: "facts" }, filled(pairs).map(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]));

const LONGEST_UNWRAPPED = 32;

/** A table that is too wide for its place shows each row as a block of named values instead. */
export function table(headings, rows) {
  const names = headings.map((heading) => heading?.firstChild?.textContent ?? heading);
  const cell = (content, index) => {
    const node = el("td", { "data-name": names[index] }, content);
    node.classList.toggle("wraps", node.textContent.length > LONGEST_UNWRAPPED);
    return node;
  };
  const head = el("thead", {}, el("tr", {}, headings.map((heading) => el("th", {}, heading))));
  const node = el("table", {}, head, el("tbody", {}, rows.map((cells) => el("tr", {}, cells.map(cell)))));
  // Its width is watched on an empty element, since stacking changes the height of the others.
  const ruler = el("div");
  const sizes = new ResizeObserver(([{ contentRect }]) => {
    if (!node.isConnected) return sizes.disconnect();
    node.classList.remove("stacked");
    node.classList.toggle("stacked", node.getBoundingClientRect().width > contentRect.width + 0.5);
  });
  sizes.observe(ruler);
  return el("div", {}, ruler, node);
}

/** `parts` are `[share of the width, class]`. */
export function bar(parts, attributes) {
  const pieces = parts.map(([share, tone]) => {
    const piece = el("div", { class: tone });
    piece.style.width = `${100 * Math.min(1, share)}%`;
    return piece;
  });
  return el("div", { class: "bar", ...attributes }, pieces);
}

async function toClipboard(text, node) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // Over plain HTTP there is no clipboard API.
    getSelection().selectAllChildren(node);
    return document.execCommand("copy");
  }
}

export function copyable(text) {
  if (!text) return null;
  const code = el("code", {}, text);
  const click = async () => {
    button.textContent = (await toClipboard(text, code)) ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  const button = el("button", { type: "button", click }, "Copy");
  return el("span", { class: "copy" }, code, button);
}
