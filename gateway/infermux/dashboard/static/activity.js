// Throughput, traffic and latency over the last ten minutes.

import { chart } from "./chart.js";
import { byId, patch } from "./dom.js";
import { compact, count, duration, sum } from "./format.js";
import { data } from "./store.js";

const CHARTS = [
  {
    title: "Tokens a second",
    format: compact,
    series: [
      { name: "generated", field: "completion_tokens", per: 1, colour: "var(--series-0)" },
      { name: "prompt", field: "prompt_tokens", per: 1, colour: "var(--series-1)", apart: true },
    ],
  },
  {
    title: "Requests a minute",
    format: compact,
    bars: true,
    series: [
      { name: "all", field: "requests", per: 60, colour: "var(--series-0)" },
      { name: "failed", field: "failed", per: 60, colour: "var(--bad)" },
    ],
  },
  {
    title: "Mean latency",
    format: duration,
    series: [
      { name: "first token", field: "first_token_seconds", colour: "var(--series-0)" },
      { name: "whole reply", field: "request_seconds", colour: "var(--series-2)" },
    ],
  },
];

export function drawActivity() {
  const { points, running, waiting, step_seconds: step } = data.activity;
  // Drop the last point: its interval has only begun, so its rates would be too low.
  const whole = points.slice(0, -1);
  const lastMinute = whole.slice(-Math.ceil(60 / step));

  function measured(series) {
    const { field, per } = series;
    if (per) {
      const rate = (point) => (point[field] * per) / step;
      const recent = sum(lastMinute, rate) / lastMinute.length;
      return { ...series, values: whole.map(rate), recent };
    }
    const answered = sum(lastMinute, (point) => point.answered);
    const total = sum(lastMinute, (point) => point[field] * point.answered);
    const recent = answered ? total / answered : null;
    return { ...series, values: whole.map((point) => point[field]), recent };
  }

  const times = whole.map((point) => point.time);
  const drawn = CHARTS.map((one) => ({ ...one, times, series: one.series.map(measured) }));
  patch(byId("charts"), drawn.map((one) => chart(one, drawActivity)));
  patch(byId("load"), `${count(running)} running · ${count(waiting)} waiting`);
}
