// A request as an expandable row: its model, the time in each phase, and advice if it was slow.

import { empty, h, pill, prose, swatch } from "./dom.js";
import { NONE, clock, compact, count, dotted, duration, plural } from "./format.js";
import { colourOf } from "./store.js";

// A `rare` phase is shown only for a request that spent time in it.
const PHASES = [
  { name: "Media", field: "media_seconds", colour: "var(--series-3)", rare: true },
  { name: "Download", field: "download_seconds", colour: "var(--series-1)", rare: true },
  { name: "Conversion", field: "conversion_seconds", colour: "var(--series-5)", rare: true },
  { name: "Queue", field: "queue_seconds", colour: "var(--queue)" },
  { name: "Load", field: "load_seconds", colour: "var(--load)" },
  { name: "Prefill", field: "prefill_seconds", colour: "var(--prefill)" },
  { name: "Decode", field: "decode_seconds", colour: "var(--decode)" },
];
const ADVICE = {
  Media: "Most of its time was spent fetching and decoding its images, sounds and files.",
  Download: "Most of its time was spent downloading the model, which happens once. `infermux pull` does it ahead of time.",
  Conversion: "Most of its time was spent converting the model, which happens once. `infermux pull` does it ahead of time.",
  Queue: "Most of its time was spent waiting for a free slot or for memory. More `slots`, `replicas` or budget would shorten that.",
  Load: "Most of its time was spent loading the model. `preload`, `pinned` or a longer `idle_timeout` would keep it ready.",
  Prefill: "Most of its time was spent on prefill. Keep the start of the prompt the same from turn to turn, so that the KV cache is reused.",
};
const SLOW_SECONDS = 1;

export const failed = (request) => !["ok", "cancelled"].includes(request.outcome);

export function requestRows(requests, otherwise = "No requests yet. Send one from the playground.") {
  if (!requests.length) return empty(otherwise);
  const head = h(
    "div.row.request.head",
    { "aria-hidden": "true" },
    ["Time", "Model", "Outcome"].map((text) => h("span", text)),
    h("span.key", PHASES.filter(({ rare }) => !rare).map(({ name, colour }) => h("span", swatch(colour), name))),
    ["Total", "In / out"].map((text) => h("span.amount", text)),
  );
  return [head, requests.map(row)];
}

function row(request) {
  const { id, model, outcome, seconds, prompt, completion } = request;
  const tone = failed(request) ? "bad" : outcome === "ok" ? "good" : "plain";
  const segments = PHASES.map(({ name, field, colour }) =>
    h("i", {
      title: `${name}: ${duration(request[field])}`,
      style: { width: `${(100 * (request[field] ?? 0)) / (seconds || 1)}%`, "--colour": colour },
    }),
  );
  return h(
    "details",
    { "data-key": id },
    h(
      "summary.row.request",
      h("span.time.muted", clock(request.time)),
      h(
        "span.name",
        swatch(colourOf(model)),
        h("span.clip", h("b", model || request.asked || "No model"), h("span.muted", request.device && ` · ${request.device}`)),
      ),
      h(
        "span.outcome",
        pill(outcome, tone),
        request.rerouted && pill("rerouted", "warn"),
        request.cache_miss && pill("cache miss", "warn"),
        request.loop && pill("loop", "warn"),
      ),
      h("span.bar", segments),
      h("span.amount.total", duration(seconds)),
      h("span.amount.tokens", prompt || completion ? `${compact(prompt)} / ${compact(completion)}` : NONE),
      request.message && h("span.message", prose(request.message)),
    ),
    details(request),
  );
}

const LOOPS = {
  thought_closed: "The model kept repeating itself in its thought, so the thought was closed.",
  ended: "The model kept repeating itself, so the reply was ended.",
};

function details(request) {
  const { variant, engine, device, prompt, cached, completion, decode_seconds: decode } = request;
  const rate = completion > 1 && decode > 0 && `${compact((completion - 1) / decode)} a second`;
  const passed = Object.entries(request.passed_over).map(([name, code]) => h("div", `${name}: `, h("code", code)));
  const facts = [
    ["Asked for", request.asked !== request.model && request.asked],
    ["Served by", variant ? dotted(variant, engine !== variant && engine, device) : "No variant"],
    ["Passed over", passed.length > 0 && passed],
    ["Prompt", prompt > 0 && `${plural(prompt, "token")}, ${count(cached)} cached`],
    ["Reply", completion > 0 && dotted(plural(completion, "token"), rate)],
    ["Cache miss", request.cache_miss],
    ["Loop", LOOPS[request.loop]],
    ["Client", dotted(request.api, request.key && `key ${request.key}`)],
    ["Id", h("code", request.id)],
  ];
  const phases = PHASES.filter(({ field, rare }) => !rare || request[field]);
  const most = phases.find(({ field }) => request[field] > Math.max(request.seconds / 2, SLOW_SECONDS));
  // The prefill advice is only for generation. Other operations count all their work as prefill, and have no KV cache.
  const applies = most?.name !== "Prefill" || decode > 0;
  const advice = !failed(request) && applies && ADVICE[most?.name];
  return h(
    "div.details",
    h("dl", facts.map(([name, value]) => value && [h("dt", name), h("dd", value)])),
    h("dl", phases.map(({ name, field, colour }) => [h("dt", swatch(colour), name), h("dd", duration(request[field]))])),
    advice && h("p.advice", prose(advice)),
  );
}
