// The requests that are running or waiting, each of which can be cancelled.

import { call } from "./api.js";
import { h, pill, swatch } from "./dom.js";
import { announce } from "./feedback.js";
import { dotted, duration, plural } from "./format.js";
import { colourOf, data, refresh } from "./store.js";

export function runningRows(most) {
  return data.running.slice(0, most).map(({ id, api, key, model, priority, phase, seconds, pieces }) =>
    h(
      "div.row.running",
      { "data-key": id },
      h("span.name", swatch(colourOf(model)), h("b.clip", model)),
      h("span.state", pill(phase[0].toUpperCase() + phase.slice(1), phase === "queue" ? "plain" : "busy")),
      h("span.about.muted.clip", dotted(api, key && `key ${key}`, priority !== "normal" && `${priority} priority`, pieces && plural(pieces, "token"))),
      h("span.amount", duration(seconds)),
      h("button", { "aria-label": `Cancel request ${id}`, onclick: () => cancel(id) }, "Cancel"),
    ),
  );
}

async function cancel(request) {
  try {
    await call("/admin/cancel", { body: { request } });
    announce(`Request ${request} was cancelled.`);
  } catch (error) {
    announce(error.message);
  }
  refresh();
}
