// The status bar's item: the VMM, the memory and the snapshot space in use, and how many changes are held.

import { element } from "./dom.js";
import { Widget } from "./lab.js";
import { size } from "./words.js";

/** @import { Timeline } from "./timeline.js" */

/** Each reading wakes the machine. */
const LEAST_MS = 3000;

export class Status extends Widget {
  /** @type {Timeline | undefined} */
  #timeline;
  #due = false;
  #last = 0;

  /** @param {() => void} onClick */
  constructor(onClick) {
    super({ node: element("button", { class: "zeish-status jp-StatusBar-TextItem jp-mod-highlighted" }) });
    this.node.addEventListener("click", onClick);
  }

  /** @param {Timeline | undefined} timeline The current notebook's. It may be the same, with news. */
  follow(timeline) {
    if (timeline !== this.#timeline || !timeline?.state) {
      this.node.textContent = "";
    }
    this.#timeline = timeline;
    if (timeline?.state && !this.#due) {
      this.#due = true;
      setTimeout(() => this.#read(), Math.max(0, this.#last + LEAST_MS - Date.now()));
    }
  }

  async #read() {
    const timeline = this.#timeline;
    [this.#due, this.#last] = [false, Date.now()];
    const found = await timeline?.ask("status").catch(() => undefined);
    if (!timeline?.state || timeline !== this.#timeline || !found?.vmm) {
      return;
    }
    const memory = `${found.memory_used === null ? "?" : size(found.memory_used)} of ${size(found.memory)}`;
    const space = size(timeline.state.steps.reduce((sum, step) => sum + step.bytes, 0));
    const held = timeline.held?.count ? ` · ${timeline.held.count} held` : "";
    const state = found.asleep ? "asleep" : `memory ${memory}`;
    this.node.textContent = `${found.emulated ? "Emulated" : found.vmm} · ${state} · snapshots ${space}${held}`;
    const emulated = found.emulated
      ? " It is emulated, which is slow and no security boundary: run zeish doctor."
      : "";
    this.node.title = `This kernel's machine runs on ${found.vmm_version}.${emulated} Click for its history.`;
  }
}
