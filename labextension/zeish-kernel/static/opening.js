// Opens a terminal in a notebook's machine, or another notebook from one of its steps.

import { Notification } from "./lab.js";
import { NOTICE_MS } from "./moves.js";
import * as words from "./words.js";

/** @import { JupyterFrontEnd } from "@jupyterlab/application" */
/** @import { NotebookPanel } from "@jupyterlab/notebook" */
/** @import { Timeline } from "./timeline.js" */

/**
 * @param {JupyterFrontEnd} app
 * @param {Timeline} timeline
 */
export async function openTerminal(app, timeline) {
  const { line } = await timeline.ask("terminal");
  const terminal = await app.commands.execute("terminal:create-new");
  terminal.content.session.send({ type: "stdin", content: [`${line}\r`] });
}

/**
 * @param {Timeline} timeline
 * @returns {Promise<void>} Once its kernel has answered.
 */
function started(timeline) {
  return new Promise((resolve, reject) => {
    const look = () => {
      if (timeline.state || timeline.problem) {
        timeline.changed.disconnect(look);
        return timeline.state ? resolve() : reject(new Error(timeline.problem));
      }
    };
    timeline.changed.connect(look);
    timeline.notebook.disposed.connect(() => reject(new Error("The new notebook was closed.")));
    look();
  });
}

/**
 * @param {JupyterFrontEnd} app
 * @param {Timeline} timeline
 * @param {Step} step
 * @param {(notebook: NotebookPanel) => Timeline | undefined} timelineOf
 */
export async function openNotebook(app, timeline, step, timelineOf) {
  const { ticket } = await timeline.ask("share", { step: step.id });
  const path = timeline.notebook.context.path;
  const cwd = path.slice(0, Math.max(0, path.lastIndexOf("/")));
  const toast = Notification.emit("Starting the new notebook…", "in-progress", { autoClose: 600_000 });
  try {
    /** @type {NotebookPanel} */
    const notebook = await app.commands.execute("notebook:create-new", {
      cwd,
      kernelName: timeline.kernel?.name,
    });
    const other = /** @type {Timeline} */ (timelineOf(notebook));
    await started(other);
    await other.ask("start_from", { ticket });
    const text = `This notebook starts from ${words.name(step)} of ${timeline.notebook.title.label}. %restore start comes back here.`;
    Notification.info(text, { autoClose: NOTICE_MS });
  } finally {
    Notification.dismiss(toast);
  }
}
