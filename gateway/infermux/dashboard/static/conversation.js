// A chat with the gateway. It lives in this page's memory, and nowhere else.

import { call, chunks } from "./api.js";

export class Conversation {
  // Each has the user's `text` and `media`, and the `reply` so far.
  turns = [];
  #running = null;

  constructor(changed) {
    this.changed = changed;
  }

  get busy() {
    return this.#running !== null;
  }

  stop() {
    this.#running?.abort();
  }

  clear() {
    this.stop();
    for (const turn of this.turns.splice(0)) turn.media.forEach((item) => item.release());
  }

  async send(text, media, { system, ...settings }) {
    const reply = { model: settings.model, text: "", reasoning: "", began: performance.now() };
    // A turn that was refused is left out, or one bad attachment would fail every later turn.
    const turns = [...this.turns.filter((turn) => turn.reply.text || !turn.reply.error), { text, media, reply }];
    this.turns.push(turns.at(-1));
    const { signal } = (this.#running = new AbortController());
    this.changed();
    try {
      const messages = (await Promise.all(turns.map(asMessages))).flat();
      if (system) messages.unshift({ role: "system", content: system });
      const body = { ...settings, messages, stream: true, stream_options: { include_usage: true } };
      const response = await call("/v1/chat/completions", { body, signal });
      const header = (name) => decodeURIComponent(response.headers.get(`x-infermux-${name}`) ?? "");
      Object.assign(reply, { variant: header("variant"), device: header("device") });
      for await (const chunk of chunks(response)) {
        take(reply, chunk);
        this.changed();
      }
    } catch (error) {
      if (signal.aborted) reply.finish = "stopped";
      else reply.error = error.message;
    }
    reply.ended = performance.now();
    this.#running = null;
    this.changed();
  }
}

async function asMessages({ text, media, reply }) {
  const parts = await Promise.all(media.map((item) => item.asPart()));
  if (text) parts.push({ type: "text", text });
  const answer = { role: "assistant", content: reply.text || "[Stopped before any answer.]", reasoning_content: reply.reasoning || undefined };
  return [{ role: "user", content: media.length ? parts : text }, ...(reply.ended ? [answer] : [])];
}

function take(reply, { choices: [choice], usage }) {
  const { content, reasoning_content: reasoning } = choice?.delta ?? {};
  if (content || reasoning) reply.first ??= performance.now();
  reply.text += content ?? "";
  reply.reasoning += reasoning ?? "";
  reply.finish = choice?.finish_reason ?? reply.finish;
  reply.usage = usage ?? reply.usage;
}
