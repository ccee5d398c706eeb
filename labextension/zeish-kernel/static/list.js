// The list of steps. Only the rows in view exist, so its length costs nothing.

import { element } from "./dom.js";
import { draw, layOut, ROW_HEIGHT } from "./graph.js";
import { Signal, Widget } from "./lab.js";
import * as words from "./words.js";

/** @import { Timeline } from "./timeline.js" */

const OUTCOMES = { running: "running", ok: "", error: "failed", stopped: "stopped" };

export class StepList extends Widget {
  /** @type {import("@lumino/signaling").Signal<StepList, void>} */
  selectionChanged = new Signal(this);
  /** @type {Step | undefined} */
  selected;
  /** The step that the selected one is compared with. */
  compared = "";
  /** @type {Timeline | undefined} */
  #timeline;
  /** @type {Step[]} */
  #steps = [];
  /** @type {import("./graph.js").Rails[]} */
  #rails = [];
  #hovered = { id: "", code: "" };
  #rows = element("div", { class: "zeish-rows", role: "presentation" });

  constructor() {
    const attributes = {
      class: "zeish-list",
      role: "listbox",
      tabindex: "0",
      "aria-label": "Steps, newest first",
    };
    super({ node: element("div", attributes) });
    this.node.append(this.#rows);
    this.node.addEventListener("scroll", () => this.update());
    this.node.addEventListener("keydown", (event) => this.#onKey(event));
    this.node.addEventListener("mousedown", (event) => {
      const row = /** @type {Element} */ (event.target).closest("[role=option]");
      if (row) {
        event.preventDefault(); // the row is about to be drawn anew, and couldn't pass the focus on
        this.node.focus();
        this.#select(Number(row.getAttribute("aria-posinset")) - 1);
      }
    });
    this.node.addEventListener("mouseover", (event) => {
      const row = /** @type {Element} */ (event.target).closest("[role=option]");
      this.#fetchCode(this.#steps[Number(row?.getAttribute("aria-posinset")) - 1]);
    });
    new ResizeObserver(() => this.update()).observe(this.node);
  }

  /**
   * @param {Timeline | undefined} timeline
   * @param {Set<string> | null} only A search's result, which is listed with no lanes.
   */
  display(timeline, only) {
    const all = timeline?.state?.steps.toReversed() ?? [];
    this.#timeline = timeline;
    this.#steps = only ? all.filter((step) => only.has(step.id)) : all;
    const drawn = only ? this.#steps.map((step) => ({ ...step, parent: null })) : all;
    this.#rails = layOut(drawn, only ?? timeline?.branch ?? new Set());
    this.selected = timeline?.steps.get(this.selected?.id ?? "");
    this.update();
  }

  /** @param {Step | undefined} step The one under the pointer, whose row may cut its code short. */
  async #fetchCode(step) {
    if (step && step.id !== this.#hovered.id) {
      const hovered = (this.#hovered = { id: step.id, code: step.label });
      hovered.code =
        (await this.#timeline?.ask("code", { step: step.id }).catch(() => null))?.code ?? step.label;
      document.getElementById(`zeish-step-${step.id}`)?.setAttribute("title", hovered.code);
    }
  }

  /** @param {number} index */
  #select(index) {
    index = Math.max(0, Math.min(this.#steps.length - 1, index));
    this.selected = this.#steps[index];
    const [top, node] = [index * ROW_HEIGHT, this.node];
    node.scrollTop = Math.min(top, Math.max(node.scrollTop, top + ROW_HEIGHT - node.clientHeight));
    this.update();
    this.selectionChanged.emit();
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    const at = this.#steps.findIndex((step) => step === this.selected);
    const page = Math.floor(this.node.clientHeight / ROW_HEIGHT);
    /** @type {Record<string, number>} */
    const to = {
      ArrowDown: at + 1,
      ArrowUp: at - 1,
      PageDown: at + page,
      PageUp: at - page,
      Home: 0,
      End: Infinity,
    };
    if (event.key in to) {
      event.preventDefault();
      this.#select(to[event.key]);
    }
  }

  onUpdateRequest() {
    const first = Math.max(0, Math.floor(this.node.scrollTop / ROW_HEIGHT) - 5);
    const shown = this.#steps.slice(first, first + Math.ceil(this.node.clientHeight / ROW_HEIGHT) + 10);
    this.#rows.style.height = `${this.#steps.length * ROW_HEIGHT}px`;
    this.#rows.style.paddingTop = `${first * ROW_HEIGHT}px`;
    this.#rows.replaceChildren(...shown.map((step, index) => this.#row(step, first + index)));
    this.node.setAttribute("aria-activedescendant", this.selected ? `zeish-step-${this.selected.id}` : "");
  }

  /**
   * @param {Step} step
   * @param {number} index
   */
  #row(step, index) {
    const isHere = step === this.#timeline?.here;
    const states = {
      "zeish-here": isHere,
      "zeish-saved": Boolean(step.saved),
      "zeish-aside": !this.#timeline?.branch.has(step.id),
      "zeish-compared": step.id === this.compared,
    };
    const classes = Object.entries(states).flatMap(([name, holds]) => (holds ? [name] : []));
    const isUndone =
      states["zeish-aside"] && step.kind === "cell" && !step.moved && !step.left_off && !step.branch;
    const space = step.removable
      ? words.size(step.bytes)
      : !step.saved && step.outcome !== "running" && "no snapshot";
    const facts = [isUndone && "undone", OUTCOMES[step.outcome], words.time(step), space]
      .filter(Boolean)
      .join(" · ");
    const attributes = {
      id: `zeish-step-${step.id}`,
      class: ["zeish-step", ...classes].join(" "),
      role: "option",
      title: step.id === this.#hovered.id ? this.#hovered.code : step.label,
      "aria-selected": `${step === this.selected}`,
      "aria-posinset": `${index + 1}`,
      "aria-setsize": `${this.#steps.length}`,
    };
    const number = words.number(step);
    const title = element(
      "div",
      { class: step.label ? "zeish-code" : "" },
      number && element("span", { class: "zeish-number" }, `${number} `),
      words.title(step),
    );
    const detail = element(
      "div",
      { class: "zeish-facts" },
      isHere && element("span", { class: "zeish-badge zeish-badge-here" }, "you are here"),
      step.left_off > 0 &&
        element("span", { class: "zeish-badge", title: words.moment(step.left_off) }, "a kernel ended here"),
      step.branch && element("span", { class: "zeish-badge", title: "A clone's branch" }, step.branch),
      ...step.names
        .filter((name) => name !== step.branch)
        .map((name) => element("span", { class: "zeish-badge" }, name)),
      facts,
    );
    return element(
      "div",
      attributes,
      draw(this.#rails[index]),
      element("div", { class: "zeish-text" }, title, detail),
    );
  }
}
