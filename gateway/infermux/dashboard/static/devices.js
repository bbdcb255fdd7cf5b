// Each device's memory, as a bar divided among its models.

import { h, pill, prose, swatch } from "./dom.js";
import { bytes, dotted, duration, percent } from "./format.js";
import { colourOf, data } from "./store.js";

export function devices() {
  const problems = Object.entries(data.devices.probe_errors).map(([probe, reason]) =>
    h("article.card.device", h("h3", `The ${probe} probe failed`), h("p.error", prose(reason))),
  );
  const lost = data.devices.peers.filter((peer) => peer.problem).map(({ name, problem }) =>
    h("article.card.device", { "data-key": name, "aria-label": name }, h("header", h("h3", name), pill("Down", "bad")), h("p.error", prose(problem))),
  );
  // A peer's health and devices are shown already.
  const servers = (data.remotes ?? []).filter(({ name }) => !data.devices.peers.some((peer) => peer.name === name));
  return [data.devices.devices.map(card), lost, servers.map(server), problems];
}

function server({ name, source, problem, is_gateway: isGateway, devices }) {
  const row = ({ device, budget, reserved }) => [
    h("p.readings", h("span", h("b", device.id), ` ${device.name}`), h("span", dotted(`${bytes(reserved)} of ${bytes(budget)}`, readings(device)))),
    h("div.bar", { "aria-hidden": "true" }, reserved > 0 && h("i", { style: { width: `${(100 * reserved) / Math.max(budget, reserved)}%`, "--colour": "var(--faint)" } })),
  ];
  const unlisted = isGateway && !devices && !problem;
  return h(
    "article.card.device.server",
    { "data-key": source, "aria-label": name },
    h("header", h("h3.clip", { title: source }, name), problem ? pill("Down", "bad") : pill("Up", "good")),
    problem && h("p.error", prose(problem)),
    devices?.map(row),
    unlisted && h("p.muted", prose("Its devices are shown if `options.api_key` is one of its admin keys, or has `lend_devices`.")),
  );
}

function card({ device, budget, reserved, free, engines, refusals }) {
  const parts = data.ps.instances
    .filter((instance) => instance.memory[device.id])
    .map(({ model, variant, state, memory }) => ({
      key: `${model}/${variant}`,
      name: model,
      note: state === "ready" ? "" : state,
      size: memory[device.id],
      colour: colourOf(model),
    }));
  const peer = data.devices.peers.find(({ name }) => device.id.startsWith(`${name}/`));
  const others = budget - reserved - free;
  if (others > budget / 200) {
    parts.push({ key: "", name: peer ? `In use on ${peer.name}` : "Other programs", size: others, colour: "var(--faint)" });
  }
  const whole = Math.max(budget, reserved, 1);
  const segments = parts.map(({ key, name, note, size, colour }) =>
    h(note ? "i.striped" : "i", {
      "data-key": key,
      title: `${name}: ${bytes(size)}`,
      style: { width: `${(100 * size) / whole}%`, "--colour": colour },
    }),
  );
  const legend = parts.map(({ name, note, size, colour }) =>
    h("li", swatch(colour), h("span.clip", name), h("span.muted", note), h("span.amount", bytes(size))),
  );
  const summary = `${bytes(reserved)} of ${bytes(budget)}`;
  return h(
    "article.card.device",
    { "data-key": device.id, "aria-label": device.id },
    h("header", h("h3", device.id), h("span.muted.clip", { title: device.name }, device.name)),
    h("p.readings", h("span", h("b", bytes(reserved)), ` of ${bytes(budget)}`), h("span", readings(device))),
    h("div.bar", { role: "img", "aria-label": `${summary} reserved` }, segments),
    h("ul", legend, h("li.muted", swatch("var(--track)"), "Free", h("span.amount", bytes(free)))),
    peer && h("p.readings", pill("Up", "good"), `${peer.name} answers in ${duration(peer.round_trip_seconds)}`),
    !engines.length && h("p.warning", prose(dotted("No engine can use it", ...Object.values(refusals)))),
  );
}

function readings({ utilization, temperature, power }) {
  return dotted(
    Number.isFinite(utilization) && `${percent(utilization)} busy`,
    Number.isFinite(temperature) && `${Math.round(temperature)} °C`,
    Number.isFinite(power) && `${Math.round(power)} W`,
  );
}
