// The playground's chat.

import { Attachment } from "./attachment.js";
import { Conversation } from "./conversation.js";
import { byId, h, patch, patchFollowing, prose, swatch } from "./dom.js";
import { copy } from "./feedback.js";
import { compact, count, dotted, duration, plural } from "./format.js";
import { markdown } from "./markdown.js";
import { colourOf } from "./store.js";

const ENDINGS = { length: "reached its token limit", stopped: "stopped" };
let frame = 0;
// Draw at most once a frame, since tokens can arrive faster than that.
const conversation = new Conversation(() => (frame ||= requestAnimationFrame(draw)));
let attached = [];
let complaint = "";

export function draw() {
  frame = 0;
  const welcome = h(
    "div.welcome",
    h("h2", "Try a model"),
    h("p.muted", "Write a message, and paste or drop an image or a recording. Nothing here is saved."),
  );
  byId("transcript").ariaBusy = conversation.busy;
  patchFollowing(byId("transcript"), conversation.turns.length ? conversation.turns.map(turn) : welcome);
  patch(byId("attachments"), attached.map(chip), complaint && h("p.error", { role: "alert" }, complaint));
  patch(byId("send"), conversation.busy ? "Stop" : "Send");
}

// By reply: its text when it was last rendered, and the result.
const rendered = new WeakMap();

function answer(reply) {
  if (rendered.get(reply)?.text !== reply.text) rendered.set(reply, { text: reply.text, box: markdown(reply.text) });
  return rendered.get(reply).box.cloneNode(true);
}

function turn(one, index, turns) {
  const { text, media, reply } = one;
  const button = (label, onclick) => h("button.quiet", { type: "button", "data-key": label, onclick }, label);
  const thinking = !reply.ended && !reply.text;
  const buttons = [
    reply.text && button("Copy", ({ target }) => copy(reply.text, target.closest(".reply").querySelector(".text"))),
    index === turns.length - 1 && button("Retry", () => act(() => conversation.retry(settings()))),
    reply.error && button("Remove", () => act(() => conversation.remove(one))),
  ];
  return [
    h("div.said", media.map((item) => item.preview()), text && h("p", text)),
    h(
      "div.reply",
      h("header", swatch(colourOf(reply.model)), h("b", reply.model), h("span.muted", dotted(reply.variant, reply.device))),
      reply.reasoning && h("details.reasoning", h("summary", thinking ? "Reasoning…" : "Reasoning"), h("p", reply.reasoning)),
      h(reply.ended ? "div.text" : "div.text.writing", answer(reply), thinking && !reply.first && h("span.muted", "Waiting for the model")),
      reply.error && h("p.notice", { role: "alert" }, prose(reply.error)),
      reply.ended && h("footer", h("span.muted", figures(reply)), buttons),
    ),
  ];
}

function act(change) {
  if (conversation.busy || !byId("settings").reportValidity()) return;
  byId("message").focus();
  change();
  draw();
}

function figures({ began, first, ended, usage, finish, leftOut }) {
  const tokens = usage?.completion_tokens;
  return dotted(
    first && `first token in ${duration((first - began) / 1000)}`,
    tokens && plural(tokens, "token"),
    tokens > 1 && ended - first > 50 && `${compact((1000 * (tokens - 1)) / (ended - first))} a second`,
    usage && `${count(usage.prompt_tokens_details?.cached_tokens ?? 0)} of ${plural(usage.prompt_tokens, "prompt token")} cached`,
    ENDINGS[finish],
    leftOut && `left out: ${leftOut}`,
  );
}

function chip(item) {
  function onclick() {
    attached = attached.filter((other) => other !== item);
    item.release();
    draw();
    byId("message").focus();
  }
  const remove = h("button.quiet", { type: "button", "aria-label": `Remove ${item.name}`, onclick }, "×");
  return h("span.chip", { "data-key": item.url }, item.kind === "image" && item.preview(), h("span.clip", item.name), remove);
}

function attach(files) {
  const refused = [...files].find((file) => !Attachment.accepts(file));
  complaint = refused ? `${refused.name} is not an image or a recording.` : "";
  attached.push(...[...files].filter(Attachment.accepts).map((file) => new Attachment(file)));
  draw();
}

function settings() {
  const number = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
  const thinking = byId("thinking").value;
  return {
    model: byId("model").value,
    system: byId("system").value.trim(),
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
    chat_template_kwargs: thinking ? { enable_thinking: thinking === "on" } : undefined,
  };
}

function send() {
  const text = byId("message").value.trim();
  if (conversation.busy || !(text || attached.length) || !byId("settings").reportValidity()) return;
  conversation.send(text, attached.splice(0), settings());
  byId("message").value = complaint = "";
  byId("transcript").scrollTop = byId("transcript").scrollHeight;
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  if (conversation.busy) conversation.stop();
  else send();
};
byId("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
byId("message").onpaste = (event) => attach(event.clipboardData.files);
byId("chat").ondragover = (event) => event.preventDefault();
byId("chat").ondrop = (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
};
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = (event) => {
  attach(event.target.files);
  event.target.value = "";
};
byId("transcript").onclick = ({ target }) => {
  const code = target.dataset.action === "copy-code" && target.closest(".code").querySelector("pre");
  if (code) copy(code.textContent, code);
};
byId("clear").onclick = () => {
  conversation.clear();
  draw();
  byId("message").focus();
};
