// Gives each notebook a timeline, and shows the current one's in the panel and the status bar.

import { markRewound } from "./cells.js";
import { addCommands, IN_PALETTE } from "./commands.js";
import { element } from "./dom.js";
import { renderForkTables } from "./fork.js";
import {
  ICommandPalette,
  IEditorLanguageRegistry,
  ILayoutRestorer,
  INotebookTracker,
  IStatusBar,
} from "./lab.js";
import { showOffer } from "./offer.js";
import { useTicket } from "./opening.js";
import { fillInMissed } from "./outputs.js";
import { HistoryPanel } from "./panel.js";
import { Status } from "./status.js";
import { Timeline } from "./timeline.js";
import { redrawLateWidgets, redrawReopenedWidgets } from "./widgets.js";

/**
 * @param {import("@jupyterlab/application").JupyterFrontEnd} app
 * @param {import("@jupyterlab/notebook").INotebookTracker} notebooks
 * @param {import("@jupyterlab/apputils").ICommandPalette | null} palette
 * @param {import("@jupyterlab/statusbar").IStatusBar | null} statusBar
 * @param {import("@jupyterlab/application").ILayoutRestorer | null} restorer
 * @param {import("@jupyterlab/codemirror").IEditorLanguageRegistry | null} languages
 */
function activate(app, notebooks, palette, statusBar, restorer, languages) {
  document.head.append(
    element("link", { rel: "stylesheet", href: new URL("style.css", import.meta.url).href }),
  );

  /** @type {WeakMap<object, Timeline>} */
  const timelines = new WeakMap();
  const current = () => (notebooks.currentWidget ? timelines.get(notebooks.currentWidget) : undefined);
  const panel = new HistoryPanel(app.commands, languages);
  const status = new Status(() => app.shell.activateById(panel.id));
  const commands = addCommands(app, panel, current);
  const updateCommands = () => commands.forEach((id) => app.commands.notifyCommandChanged(id));

  function update() {
    if (current()?.kernel && !panel.parent) {
      // Until a notebook has one of our kernels, the sidebar has no tab for them.
      app.shell.add(panel, "right", { rank: 50, activate: false });
    }
    panel.follow(current());
    status.follow(current());
    updateCommands();
  }

  notebooks.widgetAdded.connect((_, notebook) => {
    const timeline = new Timeline(notebook);
    timelines.set(notebook, timeline);
    markRewound(timeline);
    showOffer(timeline);
    useTicket(timeline);
    fillInMissed(timeline);
    redrawLateWidgets(notebook);
    redrawReopenedWidgets(timeline);
    renderForkTables(timeline);
    timeline.changed.connect(() => {
      if (timeline === current()) {
        update();
      }
    });
  });
  notebooks.currentChanged.connect(update);
  notebooks.activeCellChanged.connect(updateCommands);
  panel.list.selectionChanged.connect(updateCommands);

  IN_PALETTE.forEach((command) => palette?.addItem({ command, category: "Kernel" }));
  statusBar?.registerStatusItem("zeish-kernel:status", { item: status, align: "left", rank: 2 });
  restorer?.add(panel, panel.id);
}

/** @type {import("@jupyterlab/application").JupyterFrontEndPlugin<void>} */
const plugin = {
  id: "zeish-kernel:plugin",
  description: "The history panel, undo and redo for zeish kernels.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ICommandPalette, IStatusBar, ILayoutRestorer, IEditorLanguageRegistry],
  activate,
};

export default plugin;
