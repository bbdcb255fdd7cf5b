// The page of logs: the gateway's, and those of the engines that have a process.

import { byId, empty, h, patch, patchFollowing, pill, prose } from "./dom.js";
import { moment } from "./format.js";
import { data } from "./store.js";

export const needs = ["logs", "engines"];

const GATEWAY = "Gateway";
let shown;

export function draw() {
  if (!byId("log-pause").checked) shown = data.logs;
  if (shown) drawLines();
  if (data.engines) drawEngines();
}

function drawLines() {
  const sources = new Map([[GATEWAY, { label: GATEWAY, lines: shown.events.map(([time, text]) => `${moment(time)} ${text}`) }]]);
  for (const { model, variant, engine, running, lines } of shown.engines) {
    // A variant's replicas and ended processes are merged into one log. The gateway lists the newest first.
    const name = `${model}/${variant}`;
    const earlier = sources.get(name) ?? { lines: [] };
    const live = running || earlier.live;
    const label = `${name} (${engine}${live ? "" : ", ended"})`;
    sources.set(name, { label, live, lines: [...lines, ...earlier.lines] });
  }
  const options = [...sources].map(([value, { label }]) => h("option", { value, "data-key": value }, label));
  patch(byId("log-source"), options);
  const { lines } = sources.get(byId("log-source").value);
  const wanted = byId("log-filter").value.toLowerCase();
  const found = lines.filter((line) => line.toLowerCase().includes(wanted));
  const nothing = empty(lines.length ? "No line matches." : "Nothing has been logged.");
  patchFollowing(byId("log-lines"), found.length ? found.map(logLine) : nothing);
}

function logLine(text) {
  const tone = /\b(error|fatal|traceback|died|failed|cannot be used)\b/i.test(text) ? ".error" : /\bwarn(ing)?\b/i.test(text) ? ".warning" : "";
  return h(`div${tone}`, { "data-key": text }, text);
}

function drawEngines() {
  const row = (name, state, note) => h("div.row.engine", h("b", name), h("span", state), h("span.muted", prose(note)));
  const engines = data.engines.engines.map(({ name, unavailable, devices, refusals }) => {
    const refused = Object.entries(refusals).map(([device, reason]) => `Not ${device}: ${reason}`);
    const note = unavailable ?? [devices.join(", "), ...refused].filter(Boolean).join(". ");
    return row(name, unavailable ? pill("Unavailable") : pill("Available", "good"), note);
  });
  const broken = Object.entries(data.engines.broken_plugins);
  patch(byId("engines"), engines, broken.map(([name, reason]) => row(name, pill("Broken", "bad"), reason)));
}

byId("view-logs").oninput = draw;
