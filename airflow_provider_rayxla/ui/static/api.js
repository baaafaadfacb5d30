// Airflow's REST API, called with the signed-in user's cookie. Airflow alone decides what that user may see.

export const AIRFLOW = new URL("../", import.meta.url);

const REFUSALS = {
  401: "You are signed out. Sign in to Airflow to see this.",
  403: "You do not have permission to see this.",
};

export class Refused extends Error {}

let clockOffset = 0;

/** Epoch seconds by the server's clock, since the browser's may be wrong. */
export const now = () => (Date.now() + clockOffset) / 1000;

export const epoch = (text) => (text ? Date.parse(text) / 1000 : null);

export const path = (...parts) => parts.map(encodeURIComponent).join("/");

/** The JSON at `where`, or null if there is no such thing. */
export async function get(where, query = {}) {
  const url = new URL(`api/v2/${where}?${new URLSearchParams(query)}`, AIRFLOW);
  const response = await fetch(url, { cache: "no-store", signal: AbortSignal.timeout(30_000) });
  clockOffset = Date.parse(response.headers.get("date")) - Date.now() || 0;
  if (response.status in REFUSALS) throw new Refused(REFUSALS[response.status]);
  if (response.status === 404) return null;
  if (!response.ok) throw new Error(`Airflow answered with ${response.status}`);
  return response.json();
}

/** The items under `key` of a paged collection, and whether more than `most` exist. */
export async function list(where, key, query = {}, most = Infinity) {
  const items = [];
  for (;;) {
    const page = await get(where, { ...query, limit: 100, offset: items.length });
    items.push(...(page?.[key] ?? []));
    const more = Boolean(page?.[key].length) && items.length < page.total_entries;
    if (!more || items.length >= most) return { items, more };
  }
}
