// The page of usage: charts by day, tables by key and by model, and each key's allowance.

import { chart } from "./chart.js";
import { byId, empty, h, patch } from "./dom.js";
import { compact, count, duration } from "./format.js";
import { data } from "./store.js";

const DAY_MS = 86_400_000;
const MONEY = new Intl.NumberFormat("en", { minimumFractionDigits: 2, maximumFractionDigits: 4 });
const money = (amount) => MONEY.format(amount);
const CHARTS = [
  {
    title: "Tokens a day",
    format: compact,
    series: [
      { name: "input", field: "input_tokens", colour: "var(--series-1)" },
      { name: "output", field: "output_tokens", colour: "var(--series-0)" },
    ],
  },
  { title: "Requests a day", format: compact, series: [{ name: "requests", field: "requests", colour: "var(--series-0)" }] },
  { title: "Cost a day", format: money, series: [{ name: "cost", field: "cost", colour: "var(--series-2)" }] },
];
const COLUMNS = [
  ["Requests", "requests", count],
  ["Input", "input_tokens", count],
  ["Cached", "cached_tokens", count],
  ["Output", "output_tokens", count],
  ["Reasoning", "reasoning_tokens", count],
  ["Time", "seconds", duration],
  ["Cost", "cost", money],
];

const report = (by) => `usage?by=${by}&since=${byId("usage-since").value}`;
const reports = () => ["day", "key", "variant"].map(report);
export let needs = reports();

export function draw() {
  const [days, keys, variants] = needs.map((name) => data[name]);
  patch(byId("usage-charts"), days && charts(days));
  patch(byId("usage-keys"), keys && table(keys, "Key", (row) => row.key || "No key"));
  patch(byId("usage-models"), variants && table(variants, "Model", (row) => `${row.model}/${row.variant}`));
  byId("allowances-section").hidden = !keys?.allowances.length;
  patch(byId("allowances"), keys?.allowances.map(allowance));
}

function charts({ since, today, rows, total }) {
  const first = Date.parse(since);
  const length = (Date.parse(today) - first) / DAY_MS + 1;
  const times = Array.from({ length }, (_, index) => new Date(first + index * DAY_MS).toISOString().slice(0, 10));
  const byDay = new Map(rows.map((row) => [row.day, row]));
  const measured = (one) => ({ ...one, recent: total[one.field], values: times.map((day) => byDay.get(day)?.[one.field] ?? 0) });
  const period = { name: "in all", from: since, to: today, moment: String };
  return CHARTS.map((one) => chart({ ...one, bars: true, times, period, series: one.series.map(measured) }, draw));
}

function table({ rows }, heading, nameOf) {
  if (!rows.length) return empty("Nothing was used in this period.");
  const tokens = (row) => row.input_tokens + row.output_tokens;
  const line = (row) =>
    h("tr", h("th", { scope: "row" }, nameOf(row)), COLUMNS.map(([, field, format]) => h("td", format(row[field]))));
  return h(
    "table",
    h("thead", h("tr", [heading, ...COLUMNS.map(([title]) => title)].map((title) => h("th", { scope: "col" }, title)))),
    h("tbody", rows.toSorted((a, b) => b.cost - a.cost || tokens(b) - tokens(a)).map(line)),
  );
}

function allowance({ key, tokens_per_day, tokens_today, spend_per_month, spend_this_month }) {
  const meter = (used, limit, format, unit) => {
    const share = limit ? Math.min(used / limit, 1) : 1;
    const style = { width: `${100 * share}%`, "--colour": share < 1 ? "var(--accent)" : "var(--bad)" };
    return [h("p.readings", h("span", h("b", format(used)), ` of ${format(limit)} ${unit}`)), h("div.bar", h("i", { style }))];
  };
  return h(
    "article.card.device",
    { "data-key": key },
    h("h3", key),
    tokens_per_day !== null && meter(tokens_today, tokens_per_day, count, "tokens today"),
    spend_per_month !== null && meter(spend_this_month, spend_per_month, money, "this month"),
  );
}

// The app hears of this event too, and then polls the new reports.
byId("usage-since").oninput = () => (needs = reports());
