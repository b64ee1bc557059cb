// The page asks again and again, and follows no stream. A browser gives all the pages of one host
// six connections between them, so a few streams would leave none for the next page.

export class Poller {
  #wake = () => {};

  // `read` is called while the tab is visible, with a pause after each call.
  constructor(pauseMs, read) {
    document.addEventListener("visibilitychange", () => this.wake());
    this.#run(pauseMs, read);
  }

  // Ends the pause, or leaves out the next one if a call is under way.
  wake() {
    this.#wake();
  }

  async #run(pauseMs, read) {
    while (true) {
      const woken = new Promise((resolve) => (this.#wake = resolve));
      if (!document.hidden) await read().catch(reportError);
      const timer = document.hidden ? 0 : setTimeout(this.#wake, pauseMs);
      await woken;
      clearTimeout(timer);
    }
  }
}
