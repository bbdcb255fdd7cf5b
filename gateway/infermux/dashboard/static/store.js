// The gateway's latest reports, polled while they are on screen.

import { call } from "./api.js";

const TIMEOUT = 15_000;
// Each report is polled by itself, so that a slow one holds up no other.
const INTERVALS = { health: 2000, ps: 1000, running: 1000, requests: 2000, activity: 2000, devices: 2000, logs: 2000, models: 3000, remotes: 5000 };
const RARELY = 10_000;

// The reports, by their name under /admin.
export const data = {};
// The error of each report whose last poll failed.
export const failures = new Map();

const polls = new Map();
let changed = () => {};

export function onChange(listener) {
  changed = listener;
}

// Poll these reports, and no others.
export function watch(names) {
  for (const name of polls.keys()) if (!names.includes(name)) stop(name);
  for (const name of names) if (!polls.has(name)) poll(name);
}

export function refresh() {
  for (const name of [...polls.keys()]) poll(name);
}

function stop(name) {
  polls.get(name)?.abort();
  polls.delete(name);
  failures.delete(name);
}

async function poll(name) {
  const turn = new AbortController();
  polls.get(name)?.abort();
  polls.set(name, turn);
  try {
    const signal = AbortSignal.any([turn.signal, AbortSignal.timeout(TIMEOUT)]);
    // `health` needs no key, so the page can follow the gateway while nobody is signed in.
    const report = await (await call(name === "health" ? "/health" : `/admin/${name}`, { signal })).json();
    const moved = name === "ps" && data.ps && placements(report) !== placements(data.ps);
    const back = name === "ps" && failures.has(name);
    data[name] = report;
    failures.delete(name);
    if (back) for (const other of [...polls.keys()]) if (other !== name) poll(other);
    if (moved) for (const stale of ["models", "devices"]) if (polls.has(stale)) poll(stale);
  } catch (error) {
    if (turn.signal.aborted) return;
    failures.set(name, error);
  }
  setTimeout(() => turn.signal.aborted || poll(name), interval(name));
  changed();
}

const placements = (ps) => JSON.stringify([ps.edition, ps.fetching, ps.instances.map((i) => [i.model, i.variant, i.state])]);

// Listing the models re-inspects any that are broken, so that report is polled every second only during a load.
function interval(name) {
  const loading = (model) => model.variants.some((variant) => variant.state === "loading" || variant.download);
  if (failures.has(name)) return 2000;
  if (name === "models" && data.models.models.some(loading)) return 1000;
  return INTERVALS[name] ?? RARELY;
}

// A model has one colour everywhere.
export function colourOf(name) {
  const index = data.models?.models.findIndex((model) => model.name === name) ?? -1;
  return index < 0 ? "var(--faint)" : `var(--series-${index % 8})`;
}
