// Calling the gateway, with the admin key if there is one.

const KEY = "infermux-key";

export const key = {
  get: () => sessionStorage.getItem(KEY),
  set: (value) => sessionStorage.setItem(KEY, value),
  forget: () => sessionStorage.removeItem(KEY),
};

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export class Unreachable extends Error {}

// Every browser reports a broken connection as a TypeError, but their messages differ.
function lost(error) {
  if (error instanceof TypeError) {
    throw new Unreachable("The connection to the gateway was lost. Try again once the page has reconnected.");
  }
  throw error;
}

// Send a GET, or a POST if there is a body. An error status throws, with the gateway's message.
export async function call(path, { body, signal, secret = key.get() } = {}) {
  const headers = secret ? { authorization: `Bearer ${secret}` } : {};
  const isJson = body && !(body instanceof FormData);
  if (isJson) headers["content-type"] = "application/json";
  const sent = { method: body ? "POST" : "GET", body: isJson ? JSON.stringify(body) : body, cache: "no-store" };
  const response = await fetch(path, { ...sent, headers, signal }).catch(lost);
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw new Refusal(response.status, reply?.error?.message ?? `HTTP ${response.status}`);
}

// Say which variant and device made a reply, and what it was made without.
export function origin(response) {
  const header = (name) => decodeURIComponent(response.headers.get(`x-infermux-${name}`) ?? "");
  return { variant: header("variant"), device: header("device"), leftOut: header("left-out") };
}

// Yield the chunks of a streamed chat. An error event throws, and so does a stream that is cut short.
export async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read().catch(lost)).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice(6));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply was finished.");
}
