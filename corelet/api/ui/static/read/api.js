// Reads from the agent. The token stays in this tab, and is sent only as a header.

const TIMEOUT_MS = 20e3;

export class Refused extends Error {
  constructor(status, reason) {
    super(reason);
    this.status = status;
  }
}

export const hasToken = () => sessionStorage.getItem("token") !== null;
export const keepToken = (token) => sessionStorage.setItem("token", token);
export const forgetToken = () => sessionStorage.removeItem("token");

export async function getText(path, query = {}) {
  const headers = hasToken() ? { "X-Nomad-Token": sessionStorage.getItem("token") } : {};
  const url = `/v1/${path}?${new URLSearchParams(query)}`;
  const reply = await fetch(url, { headers, signal: AbortSignal.timeout(TIMEOUT_MS), cache: "no-store" });
  const text = await reply.text();
  // The agent's advice about the token is for a shell.
  if (!reply.ok) throw new Refused(reply.status, text.replace(/ Set NOMAD_TOKEN.*/s, ""));
  return text;
}

export const get = async (path, query) => JSON.parse(await getText(path, query));
