// The side panel: the held changes, a search box, the list of steps, and the selected one's actions and details.

import { Details } from "./details.js";
import { element } from "./dom.js";
import { HeldList } from "./held.js";
import { historyIcon } from "./icons.js";
import { CommandToolbarButton, Panel, SplitPanel, Toolbar, Widget } from "./lab.js";
import { StepList } from "./list.js";

/** @import { IEditorLanguageRegistry } from "@jupyterlab/codemirror" */
/** @import { CommandRegistry } from "@lumino/commands" */
/** @import { Timeline } from "./timeline.js" */

export class HistoryPanel extends Panel {
  list = new StepList();
  /** @type {Timeline | undefined} */
  #timeline;
  /** @type {Set<string> | null} */
  #found = null;
  #details;
  #held = new HeldList();
  #split = new SplitPanel({ orientation: "vertical", spacing: 1 });
  #message = element("p", { class: "zeish-note", role: "status" });
  #search = element("input", {
    type: "search",
    class: "jp-mod-styled",
    placeholder: "Search code or variables",
    "aria-label": "Search the steps",
  });

  /**
   * @param {CommandRegistry} commands
   * @param {IEditorLanguageRegistry | null} languages
   */
  constructor(commands, languages) {
    super();
    this.id = "zeish-history";
    this.title.icon = historyIcon;
    this.title.caption = "Machine History";
    this.addClass("zeish-panel");
    this.#details = new Details(languages);

    const actions = new Toolbar();
    for (const action of ["restore", "name", "compare", "delete"]) {
      actions.addItem(action, new CommandToolbarButton({ commands, id: `zeish:${action}-step` }));
    }
    actions.node.setAttribute("aria-label", "Actions on the selected step");
    const more = new Toolbar();
    more.addItem("notebook", new CommandToolbarButton({ commands, id: "zeish:notebook-step" }));
    more.node.setAttribute("aria-label", "More actions on the selected step");
    const lower = new Panel();
    lower.addClass("zeish-lower");
    [actions, more, this.#details].forEach((widget) => lower.addWidget(widget));
    [this.list, lower].forEach((widget) => this.#split.addWidget(widget));
    this.#split.setRelativeSizes([1, 1]);
    const head = element(
      "div",
      { class: "zeish-head" },
      element("h2", {}, "Machine History"),
      this.#search,
      this.#message,
    );
    [this.#held, new Widget({ node: head }), this.#split].forEach((widget) => this.addWidget(widget));

    this.list.selectionChanged.connect(() => this.#draw());
    this.#search.addEventListener("input", () => this.#find());
    this.#search.addEventListener("keydown", (event) => event.key === "ArrowDown" && this.list.node.focus());
  }

  /** @param {Timeline | undefined} timeline The current notebook's. It may be the same, with news. */
  follow(timeline) {
    this.#timeline = timeline;
    if (this.isVisible) {
      this.#find();
    }
  }

  /** Begin a comparison with the selected step, or end it. */
  toggleComparison() {
    this.list.compared = this.list.compared ? "" : (this.list.selected?.id ?? "");
    this.#draw();
  }

  onAfterShow() {
    this.#find();
  }

  onAfterAttach() {
    this.#find();
  }

  onActivateRequest() {
    this.list.node.focus();
  }

  async #find() {
    const [timeline, text] = [this.#timeline, this.#search.value];
    const wanted = timeline?.state && text.trim();
    const found = wanted
      ? await timeline.ask("search", { text: wanted.slice(0, 500) }).catch(() => null)
      : null;
    if (timeline === this.#timeline && text === this.#search.value) {
      this.#found = found && new Set(found.steps);
      this.#draw();
    }
  }

  #draw() {
    const timeline = this.#timeline;
    const compared = timeline?.steps.get(this.list.compared);
    this.list.compared = compared?.id ?? "";
    this.#held.display(timeline);
    this.list.display(timeline, this.#found);
    this.#details.display(timeline, this.list.selected, compared);
    this.#message.textContent = this.#explain();
    this.#search.hidden = !timeline?.state;
    this.#split.setHidden(!timeline?.state);
    this.#split.update(); // the message may have changed its room
  }

  #explain() {
    const timeline = this.#timeline;
    if (!timeline?.kernel) {
      return "A notebook on a zeish kernel shows its history here.";
    }
    if (!timeline.state) {
      return timeline.problem || "Waiting for the kernel…";
    }
    if (this.#found?.size === 0) {
      return "No step matches.";
    }
    return timeline.state.autosnapshot === "off"
      ? "Automatic snapshots are off: %autosnapshot auto turns them on."
      : "";
  }
}
