// Shows one log as it grows. What is shown is a row of blocks, and only the last of them, which is
// the unfinished line, is ever drawn again. So a selection stays, and so does the reader's place.

import { PLAIN, parseAnsi } from "../decide/ansi.js";
import { bytes } from "../decide/format.js";
import { sizeOf, splitAfterLastLine, startOf, textOf } from "../decide/pieces.js";
import { LogReader } from "../read/log.js";
import { byId, make, redraw } from "./dom.js";

const FOLLOWED_BYTES = 512 << 10; // Kept while the reader is at the end, and has selected nothing.
const MOST_BYTES = 4 << 20;
const LONGEST_LINE_BYTES = 64 << 10; // A longer one is shown in parts.

export class LogView {
  #reader;
  #blocks = []; // Each has its `element`, its `size`, and the place of its `start`.
  #last = { element: make("span"), pieces: [], style: PLAIN };
  #hasRead = false;
  #wantsEarlier = false;
  #hasLoadedEarlier = false; // Then the reader wants it, so it is not dropped while there is room.
  #isClosed = false;
  #problem = "";

  constructor(view) {
    [this.view, this.#reader] = [view, new LogReader(view)];
    byId("log").replaceChildren(this.#last.element);
    this.#drawNotes();
  }

  close() {
    this.#isClosed = true;
    byId("log").replaceChildren();
  }

  askForEarlier() {
    this.#wantsEarlier = true;
  }

  async read(hasStarted) {
    try {
      if (hasStarted) await (this.#wantsEarlier ? this.#readEarlier() : this.#readNewer());
      this.#problem = hasStarted ? "" : "The task has not started.";
    } catch (error) {
      // The header says so if the agent does not answer.
      if (!["TypeError", "TimeoutError"].includes(error.name)) this.#problem = error.message;
    }
    if (!this.#isClosed) this.#drawNotes();
  }

  get #size() {
    return this.#blocks.reduce((sum, { size }) => sum + size, sizeOf(this.#last.pieces));
  }

  get #isPaused() {
    return this.#size >= MOST_BYTES && !isFollowing();
  }

  async #readNewer() {
    if (this.#isPaused) return;
    const { pieces, followsGap } = await this.#reader.newer();
    this.#hasRead = true;
    if (this.#isClosed || !pieces.length) return;
    const follows = isFollowing();
    if (followsGap) {
      this.#finish(this.#last.pieces);
      this.#last.element.before(make("span.gap", "Some output is left out here: it came too fast, or was deleted."));
    }
    const all = [...this.#last.pieces, ...pieces];
    let [whole, rest] = splitAfterLastLine(all);
    if (sizeOf(rest) > LONGEST_LINE_BYTES) [whole, rest] = [all, []];
    this.#finish(whole);
    this.#last.pieces = rest;
    fill(this.#last.element, rest, this.#last.style);
    if (!follows) return;
    this.#dropOldest();
    byId("log").scrollTop = byId("log").scrollHeight;
  }

  // Makes a block of the last element, and begins another.
  #finish(pieces) {
    if (!pieces.length) return;
    const { element } = this.#last;
    this.#blocks.push({ element, size: sizeOf(pieces), start: startOf(pieces) });
    this.#last = { element: make("span"), pieces: [], style: fill(element, pieces, this.#last.style) };
    element.after(this.#last.element);
  }

  #dropOldest() {
    let excess = this.#size - (this.#hasLoadedEarlier ? MOST_BYTES - FOLLOWED_BYTES : FOLLOWED_BYTES);
    while (this.#blocks.length > 1 && excess > 0) {
      excess -= this.#blocks.shift().size;
      const [{ element, start }] = this.#blocks;
      while (element.previousSibling) element.previousSibling.remove();
      Object.assign(this.#reader, { start, hasEarlier: true });
    }
  }

  async #readEarlier() {
    this.#wantsEarlier = false;
    const pieces = await this.#reader.earlier(this.#size, 2 * MOST_BYTES);
    if (this.#isClosed || !pieces.length) return;
    const [log, element] = [byId("log"), make("span")];
    const fromEnd = log.scrollHeight - log.scrollTop;
    fill(element, pieces, PLAIN);
    log.prepend(element);
    log.scrollTop = log.scrollHeight - fromEnd;
    this.#blocks.unshift({ element, size: sizeOf(pieces), start: startOf(pieces) });
    this.#hasLoadedEarlier = true;
  }

  #drawNotes() {
    const [size, { hasEarlier, isRotated }] = [this.#size, this.#reader];
    let note = "";
    if (!this.#hasRead) note = "Loading…";
    else if (!size) note = `Nothing has been written to ${this.view.log}.`;
    else if (this.#isPaused) note = `Paused at ${bytes(MOST_BYTES)}. Scroll to the end to go on.`;
    else if (hasEarlier) note = `Cut to the last ${bytes(size)}.`;
    else if (isRotated) note = "Earlier output has been rotated away.";
    redraw(byId("log-note"), this.#problem || note);
    byId("earlier").hidden = !hasEarlier || size >= MOST_BYTES;
  }
}

function isFollowing() {
  const [log, selection] = [byId("log"), getSelection()];
  const hasSelection = !selection.isCollapsed && selection.containsNode(log, true);
  return !hasSelection && log.scrollHeight - log.scrollTop - log.clientHeight < 8;
}

// Gives the style that is in force after the pieces.
function fill(element, pieces, styleBefore) {
  const { runs, style } = parseAnsi(textOf(pieces), styleBefore);
  redraw(element, runs.map(({ text, classes }) => (classes ? make("span", { class: classes }, text) : text)));
  return style;
}
