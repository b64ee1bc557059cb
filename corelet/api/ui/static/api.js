// Reads from the agent. The token stays in this tab, and is sent only as a header.

export class Refused extends Error {
  constructor(status, reason) {
    super(reason);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem("token") !== null;
export const keepToken = (token) => sessionStorage.setItem("token", token);

async function open(path, query, signal) {
  const headers = hasToken() ? { "X-Nomad-Token": sessionStorage.getItem("token") } : {};
  const url = `/v1/${path}?${new URLSearchParams(query)}`;
  const reply = await fetch(url, { headers, signal, cache: "no-store" });
  if (!reply.ok) throw new Refused(reply.status, await reply.text());
  return reply;
}

export async function get(path, query, signal) {
  return (await open(path, query, signal)).json();
}

// Gives the text as it comes, until the agent ends it.
export async function follow(path, query, signal, onText) {
  const { body } = await open(path, query, signal);
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  for (let part = await reader.read(); !part.done; part = await reader.read()) onText(part.value);
}
