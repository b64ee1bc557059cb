// What the page knows of the host, and how fresh that is.

import { withSamples } from "../decide/history.js";
import { get } from "./api.js";

export const STALE_MS = 6000;

const EVERYWHERE = { namespace: "*" };

export class Host {
  overview = null;
  map = null;
  whyNoMap = "";
  reasons = null; // For one cpu.
  history = new Map();
  refusal = null; // Set when the agent wants another token.

  #digest = "";
  #agentTime = 0;
  #heardAt = { overview: performance.now() };
  #errors = {};

  // By the agent's clock, which the browser's may not agree with. It stops when the data does.
  get now() {
    return this.#agentTime;
  }

  get ageMs() {
    return performance.now() - Math.min(...Object.values(this.#heardAt));
  }

  get error() {
    return Object.values(this.#errors).find(Boolean);
  }

  get isStale() {
    return this.ageMs > STALE_MS || Boolean(this.error);
  }

  readOverview() {
    return this.#read("overview", async () => {
      const reply = await get("corelet/overview", { ...EVERYWHERE, unless: this.#digest });
      [this.#agentTime, this.#digest] = [reply.Time, reply.Digest];
      this.overview = reply.Overview ?? this.overview;
    });
  }

  // One sample serves both, since the second is asked for while it is fresh.
  readLoad() {
    return this.#read("load", async () => {
      const samples = await get("corelet/overview/usage", EVERYWHERE);
      this.history = withSamples(this.history, samples, this.now);
      try {
        [this.map, this.whyNoMap] = [await get("corelet/cores"), ""];
      } catch (error) {
        if (error.status !== 403) throw error;
        [this.map, this.whyNoMap] = [null, error.message];
      }
    });
  }

  async readReasons(cpu) {
    const answers = await get("corelet/cores/why", { subject: cpu }).catch((error) => [
      { Summary: error.status === 404 ? `This host has no cpu ${cpu}.` : error.message, Reasons: [] },
    ]);
    this.reasons = { cpu, answers };
  }

  async #read(part, read) {
    this.#heardAt[part] ??= performance.now();
    try {
      await read();
      [this.#heardAt[part], this.#errors[part]] = [performance.now(), null];
    } catch (error) {
      if (error.status === 403) this.refusal = error;
      else this.#errors[part] = error;
    }
  }
}
