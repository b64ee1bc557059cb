// Reads one log in short requests. Each asks for the log's last bytes, and keeps what is new.

import { endOf, fromFirstWholeLine, isBefore, parseFrames, sizeOf, splitAt, startOf } from "../decide/pieces.js";
import { getText } from "./api.js";

const FIRST_BYTES = 64 << 10;
const EARLIER_BYTES = 256 << 10;
const NEWER_BYTES = [2 << 10, 64 << 10, 512 << 10]; // Tried in turn, until one overlaps what is shown.

export class LogReader {
  start = null; // The place where what has been given out begins.
  hasEarlier = false;

  #end = null;
  #path;
  #query;

  constructor({ alloc, task, log }) {
    this.#path = `client/fs/logs/${encodeURIComponent(alloc)}`;
    this.#query = { task, type: log, origin: "end" };
  }

  // What has been written since the last call, and whether some of it was missed.
  async newer() {
    if (!this.#end) return { pieces: await this.#first(), followsGap: false };
    let last;
    for (const count of NEWER_BYTES) {
      last = await this.#last(count);
      if (last.isAll || !isBefore(this.#end, startOf(last.pieces))) break;
    }
    if (!last.pieces.length) return { pieces: [], followsGap: false };
    // A log that ends before what is shown has been emptied, so all of it is new.
    const followsGap = isBefore(this.#end, startOf(last.pieces)) || isBefore(endOf(last.pieces), this.#end);
    let pieces = followsGap ? last.pieces : splitAt(last.pieces, this.#end)[1];
    if (followsGap && !last.isAll) pieces = fromFirstWholeLine(pieces);
    this.#end = endOf(last.pieces);
    return { pieces, followsGap };
  }

  // What comes before `start`. The log may have grown by much more than the `shownBytes` since.
  async earlier(shownBytes, mostBytes) {
    for (let count = shownBytes + EARLIER_BYTES; ; count *= 2) {
      const { pieces, isAll } = await this.#last(count);
      const [before] = splitAt(pieces, this.start);
      if (before.length || isAll) return this.#beginWith(before, isAll);
      if (count > mostBytes) throw new Error("The log has grown too far to load what came before.");
    }
  }

  // Whether rotation has deleted the log's beginning.
  get isRotated() {
    return !this.hasEarlier && this.start?.file > 0;
  }

  async #first() {
    const { pieces, isAll } = await this.#last(FIRST_BYTES);
    if (pieces.length) this.#end = endOf(pieces);
    return this.#beginWith(pieces, isAll);
  }

  #beginWith(pieces, isAll) {
    const whole = isAll ? pieces : fromFirstWholeLine(pieces);
    if (whole.length) this.start = startOf(whole);
    this.hasEarlier = !isAll;
    return whole;
  }

  async #last(count) {
    const pieces = parseFrames(await getText(this.#path, { ...this.#query, offset: count }));
    return { pieces, isAll: sizeOf(pieces) < count || !isBefore({ file: 0, offset: 0 }, startOf(pieces)) };
  }
}
