// A chat with the gateway. It lives in this page's memory, and nowhere else.

import { call, chunks, origin } from "./api.js";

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

  remove(turn) {
    this.turns = this.turns.filter((other) => other !== turn);
    turn.media.forEach((item) => item.release());
  }

  // Ask again for the last reply.
  retry(settings) {
    const { text, media } = this.turns.pop();
    this.send(text, media, settings);
  }

  async send(text, media, { system, ...settings }) {
    const reply = { model: settings.model, text: "", reasoning: "", began: performance.now() };
    this.turns.push({ text, media, reply });
    const { signal } = (this.#running = new AbortController());
    this.changed();
    try {
      const messages = (await Promise.all(this.turns.map(asMessages))).flat();
      if (system) messages.unshift({ role: "system", content: system });
      const body = { ...settings, messages, stream: true, stream_options: { include_usage: true } };
      const response = await call("/v1/chat/completions", { body, signal });
      Object.assign(reply, origin(response));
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
  // With an answer after it, a message that failed is history, in which a bad attachment fails nothing.
  const missing = reply.error ? "[The request failed before any answer.]" : "[Stopped before any answer.]";
  const answer = { role: "assistant", content: reply.text || missing, reasoning_content: reply.reasoning || undefined };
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
