// Running in an iframe of Airflow's page (the host): following its theme and navigation, and refreshing the content.

import { AIRFLOW, Refused } from "./api.js";
import { el, muted, notice } from "./dom.js";

const THEME = ["colors-fg", "colors-fg-muted", "colors-bg-panel", "fonts-body"];
const RETRY_SECONDS = 5;

// Null for a page that was opened on its own.
const host = window.frameElement?.ownerDocument ?? null;

function takeTheme() {
  const root = document.documentElement;
  const dark = host?.documentElement.classList.contains("dark") ?? matchMedia("(prefers-color-scheme: dark)").matches;
  root.classList.toggle("dark", dark);
  for (const name of host ? THEME.map((token) => `--chakra-${token}`) : []) {
    root.style.setProperty(name, parent.getComputedStyle(host.body).getPropertyValue(name));
  }
}

/** A link to a page of Airflow. The iframe may not navigate its host, so the link goes through the host's router. */
export function airflowLink(where, text) {
  const href = new URL(where, AIRFLOW).href;
  const click = (event) => {
    if (!host || event.button > 1) return;
    event.preventDefault();
    // The frame's sandbox allows no new tab, so the host opens it.
    if (event.button || event.ctrlKey || event.metaKey || event.shiftKey)
      return void parent.open(href, "_blank", "noopener");
    parent.history.pushState({ idx: (parent.history.state?.idx ?? 0) + 1 }, "", href);
    parent.dispatchEvent(new parent.PopStateEvent("popstate"));
  };
  return el("a", { href, click, auxclick: click }, text);
}

/** The address of Airflow's page, below its base. This page starts anew when that changes. */
export function followHost() {
  if (!host) return "";
  const opened = parent.location.pathname;
  // The host keeps this iframe when it goes to another task, and its router emits no event, so poll.
  const watch = setInterval(() => {
    if (parent.location.pathname === opened) return;
    clearInterval(watch);
    document.body.hidden = true;
    location.reload();
  }, 100);
  return opened.slice(AIRFLOW.pathname.length);
}

const drawn = new Map();

const controls = (slot) => [...slot.querySelectorAll("a, button, input, select, summary, [tabindex]")];

const nameOf = (control) =>
  `${control.tagName} ${control.getAttribute("aria-label") ?? (control.closest("label") ?? control).textContent}`;

/** Replace a slot's content. The keyboard's focus moves to the same control in the new content. */
function refill(slot, content) {
  const focused = document.activeElement;
  const before = controls(slot);
  slot.replaceChildren(...content);
  if (!before.includes(focused)) return;
  const namesakes = (all) => all.filter((control) => nameOf(control) === nameOf(focused));
  const after = controls(slot);
  (namesakes(after)[namesakes(before).indexOf(focused)] ?? after[before.indexOf(focused)])?.focus({ preventScroll: true });
}

/** Each section is `[build, ...arguments]`, and is rebuilt only when those change: selections and folds survive. */
function draw(sections) {
  const main = document.querySelector("main");
  sections.forEach(([build, ...data], index) => {
    const slot = main.children[index] ?? main.appendChild(el("div", { class: "stack" }));
    const key = JSON.stringify([build.name, data]);
    if (drawn.get(slot) !== key) refill(slot, [build(...data)].flat().filter(Boolean));
    drawn.set(slot, key);
  });
  for (const slot of [...main.children].slice(sections.length)) {
    drawn.delete(slot);
    slot.remove();
  }
}

const outage = (message) =>
  message && notice("warn", "Airflow does not answer", el("p", {}, `${message}. What is below may be out of date.`));

/** Refresh at once, because something that the page depends on has changed. */
export let lookAgain;

/** Refresh the page repeatedly. `load` returns `{sections, seconds}`: what to show, and when to call it again. */
export function keepShowing(load) {
  takeTheme();
  if (host) new MutationObserver(takeTheme).observe(host.documentElement, { attributes: true });
  let sections = [[muted, "Loading…"]];
  let timer;
  let looks = 0;

  async function look() {
    clearTimeout(timer);
    const own = ++looks;
    let view = { sections, seconds: RETRY_SECONDS };
    let problem = null;
    try {
      view = await load();
    } catch (error) {
      if (error instanceof Refused) view = { sections: [[muted, error.message]], seconds: 60 };
      else problem = error.message;
    }
    if (own !== looks) return;
    sections = view.sections;
    timer = setTimeout(() => document.hidden || look(), 1000 * view.seconds);
    draw([[outage, problem], ...sections]);
  }

  document.addEventListener("visibilitychange", () => document.hidden || look());
  draw(sections);
  lookAgain = look;
  look();
}
