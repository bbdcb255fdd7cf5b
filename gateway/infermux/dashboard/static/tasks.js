// The playground for every task but chat: similarity, ranking, transcription, speech and images.

import { call, origin } from "./api.js";
import { byId, h, patch, prose, swatch } from "./dom.js";
import { copy } from "./feedback.js";
import { compact, dotted, duration, plural, sum } from "./format.js";
import { Recorder } from "./recorder.js";
import { colourOf } from "./store.js";

// For each task: its button's label, its route, the request for a model, and how to show the reply.
const TASKS = {
  embed: {
    label: "Compare",
    path: "/v1/embeddings",
    body: (model) => ({ model, input: [byId("query").value, ...texts()] }),
    async show(response, { input }) {
      const { data, usage } = await response.json();
      const [query, ...others] = data.map(({ embedding }) => embedding);
      // The gateway scales each vector to length 1, so this product is the cosine.
      const cosines = others.map((vector) => sum([...vector.keys()], (at) => vector[at] * query[at]));
      return { view: scores(input.slice(1), cosines, "Similarity"), tokens: usage?.prompt_tokens, note: `${query.length} dimensions` };
    },
  },
  rerank: {
    label: "Rank",
    path: "/v1/rerank",
    body: (model) => ({ model, query: byId("query").value, documents: texts() }),
    async show(response, { documents }) {
      const { results, usage } = await response.json();
      const ranked = results.map(({ index }) => documents[index]);
      return { view: scores(ranked, results.map((result) => result.relevance_score), "Relevance"), tokens: usage?.total_tokens };
    },
  },
  transcribe: {
    label: "Transcribe",
    path: "/v1/audio/transcriptions",
    body(model) {
      if (!sound) throw new Error("Choose a file, or record one.");
      const form = new FormData();
      form.set("model", model);
      form.set("file", sound);
      return form;
    },
    async show(response) {
      const { text } = await response.json();
      const shown = h("p.transcript", text.trim() || "No speech was heard.");
      return { view: [shown, text.trim() && h("button", { type: "button", onclick: () => copy(text, shown) }, "Copy")] };
    },
  },
  speak: {
    label: "Speak",
    path: "/v1/audio/speech",
    body: (model) => ({ model, input: byId("spoken").value, voice: byId("voice").value.trim() || "alloy" }),
    async show(response) {
      const url = URL.createObjectURL(new Blob([await response.arrayBuffer()], { type: "audio/mpeg" }));
      const player = h("audio", { src: url, controls: "", autoplay: "", "aria-label": "The speech" });
      return { view: [player, h("a", { href: url, download: "speech.mp3" }, "Save")], url };
    },
  },
  generate_image: {
    label: "Generate",
    path: "/v1/images/generations",
    body: (model) => ({
      model,
      prompt: byId("picture").value,
      size: byId("size").value.trim() || undefined,
      steps: byId("steps").valueAsNumber || undefined,
    }),
    async show(response, { prompt }) {
      const bytes = Uint8Array.from(atob((await response.json()).data[0].b64_json), (letter) => letter.charCodeAt(0));
      const url = URL.createObjectURL(new Blob([bytes], { type: "image/png" }));
      return { view: [h("img", { src: url, alt: prompt }), h("a", { href: url, download: "image.png" }, "Save")], url };
    },
  },
};

// The task and the model that are chosen, the request under way, and the outcome of the last one.
let chosen = {};
let running = null;
let outcome = {};
let sound = null;
const recorder = new Recorder();

const texts = () => byId("texts").value.split("\n").filter((line) => line.trim());

export function draw(task, model) {
  if (task !== chosen.task || model !== chosen.model) {
    chosen = { task, model };
    running?.abort();
    recorder.discard();
    show({});
  }
  if (!(task in TASKS)) return;
  for (const field of byId("task-form").querySelectorAll("[required]")) field.disabled = Boolean(field.closest("[data-tasks][hidden]"));
  patch(byId("perform"), running ? "Stop" : TASKS[task].label);
  patch(byId("record"), recorder.isRecording ? "Stop and transcribe" : "Record");
  patch(byId("sound-name"), recorder.isRecording ? "The microphone is on." : (sound?.name ?? ""));
}

const redraw = () => draw(chosen.task, chosen.model);

function show(next) {
  if (outcome.url) URL.revokeObjectURL(outcome.url);
  outcome = next;
  byId("outcome").replaceChildren(h("div.reply", next.header, next.view, next.footer));
}

const failure = (error) => ({ view: h("p.notice", { role: "alert" }, prose(error.message)) });

async function perform() {
  const { task, model } = chosen;
  const turn = (running = new AbortController());
  show({ view: h("p.muted.writing", "Waiting for the model") });
  redraw();
  const began = performance.now();
  let result;
  try {
    const body = TASKS[task].body(model);
    const response = await call(TASKS[task].path, { body, signal: turn.signal });
    const { tokens, note, ...shown } = await TASKS[task].show(response, body);
    const seconds = (performance.now() - began) / 1000;
    const { variant, device, leftOut } = origin(response);
    const speed = tokens && `${plural(tokens, "token")} at ${compact(tokens / seconds)} a second`;
    result = {
      ...shown,
      header: h("header", swatch(colourOf(model)), h("b", model), h("span.muted", dotted(variant, device))),
      footer: h("footer.muted", dotted(duration(seconds), speed, note, leftOut && `left out: ${leftOut}`)),
    };
  } catch (error) {
    result = turn.signal.aborted ? { view: h("p.muted", "Stopped.") } : failure(error);
  }
  if (running === turn) running = null;
  if (task === chosen.task && model === chosen.model) show(result);
  redraw();
}

function scores(labels, values, heading) {
  const rows = labels.map((label, at) => [label, values[at]]).sort((a, b) => b[1] - a[1]);
  const bar = (value) => h("div.bar", h("i", { style: { width: `${100 * Math.max(value, 0)}%`, "--colour": "var(--accent)" } }));
  return h(
    "table.scores",
    h("thead", h("tr", h("th", "Text"), h("th.amount", heading))),
    h("tbody", rows.map(([label, value]) => h("tr", h("td", label), h("td.amount", value.toFixed(3), bar(value))))),
  );
}

function transcribe(file) {
  sound = file;
  running?.abort();
  perform();
}

byId("task-form").onsubmit = (event) => {
  event.preventDefault();
  if (running) running.abort();
  else perform();
};
byId("choose-sound").onclick = () => byId("sound").click();
byId("sound").onchange = ({ target }) => {
  if (target.files.length) transcribe(target.files[0]);
  target.value = "";
};
byId("record").onclick = async () => {
  try {
    if (recorder.isRecording) transcribe(await recorder.stop());
    else await recorder.start();
  } catch (error) {
    show(failure(error));
  }
  redraw();
};
// The microphone must not stay on behind another page.
addEventListener("hashchange", () => recorder.discard());
