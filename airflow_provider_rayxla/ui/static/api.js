// Airflow's REST API, called with the signed-in user's cookie. Airflow alone decides what that user may see.

export const AIRFLOW = new URL("../", import.meta.url);

const REFUSALS = {
  401: "You are signed out. Sign in to Airflow to see this.",
  403: "You do not have permission to see this.",
};

export class Refused extends Error {}

class Crashed extends Error {}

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
  if (!response.ok) throw new (response.status === 500 ? Crashed : Error)(`Airflow answered with ${response.status}`);
  return response.json();
}

async function page(where, key, query) {
  const found = await get(where, query);
  return { items: found?.[key] ?? [], total: found?.total_entries ?? 0 };
}

/** A page with null for each item that makes Airflow fail. A failing page is halved until those items are found. */
export async function pageWithGaps(where, key, query) {
  const { offset, limit } = query;
  try {
    return await page(where, key, query);
  } catch (error) {
    if (!(error instanceof Crashed)) throw error;
    if (limit === 1) return { items: [null], total: Infinity };
    const half = Math.ceil(limit / 2);
    const first = await pageWithGaps(where, key, { ...query, limit: half });
    const second = await pageWithGaps(where, key, { ...query, offset: offset + half, limit: limit - half });
    return { items: [...first.items, ...second.items], total: Math.min(first.total, second.total) };
  }
}

/** The items under `key` of a paged collection, and whether more than `most` exist. */
export async function list(where, key, query = {}, most = Infinity, read = page) {
  const items = [];
  for (;;) {
    const found = await read(where, key, { ...query, limit: Math.min(100, most), offset: items.length });
    items.push(...found.items);
    const more = found.items.length > 0 && items.length < found.total;
    if (!more || items.length >= most) return { items, more };
  }
}
