// Opens a terminal in a notebook's machine, or another notebook from one of its steps.
// Notebook 7 opens either in another page, so each is made ready before it is opened.

import { move } from "./moves.js";
import * as words from "./words.js";

/** @import { JupyterFrontEnd } from "@jupyterlab/application" */
/** @import { Timeline } from "./timeline.js" */

const TICKET = "zeish_start_from";

/**
 * @param {JupyterFrontEnd} app
 * @param {Timeline} timeline
 */
export async function openTerminal(app, timeline) {
  const { line } = await timeline.ask("terminal");
  const session = await app.serviceManager.terminals.startNew();
  session.send({ type: "stdin", content: [`${line}\r`] });
  await app.commands.execute("terminal:open", { name: session.name });
}

/**
 * @param {JupyterFrontEnd} app
 * @param {Timeline} timeline
 * @param {Step} step
 */
export async function openNotebook(app, timeline, step) {
  const { ticket } = await timeline.ask("share", { step: step.id });
  const [{ context, model }, { contents }] = [timeline.notebook, app.serviceManager];
  const folder = context.path.slice(0, Math.max(0, context.path.lastIndexOf("/")));
  const { path } = await contents.newUntitled({ path: folder, type: "notebook" });
  const kernelspec = {
    display_name: "",
    .../** @type {object} */ (model?.getMetadata("kernelspec")),
    name: timeline.kernel?.name,
  };
  const source = `# This kernel starts from ${words.name(step)} of ${timeline.notebook.title.label}`.replace(
    /\s/g,
    " ",
  );
  const cell = { cell_type: "code", id: "start", source, metadata: {}, outputs: [], execution_count: null };
  const content = {
    nbformat: 4,
    nbformat_minor: 5,
    metadata: { kernelspec, [TICKET]: ticket },
    cells: [cell],
  };
  await contents.save(path, { type: "notebook", format: "json", content });
  await app.commands.execute("docmanager:open", { path, factory: "Notebook" });
}

/**
 * Takes a notebook that `openNotebook` has made to its step.
 * @param {Timeline} timeline
 */
export function useTicket(timeline) {
  timeline.changed.connect(async () => {
    const { model, context } = timeline.notebook;
    const ticket = timeline.state && context.isReady && model?.getMetadata(TICKET);
    if (ticket) {
      model?.deleteMetadata(TICKET);
      await move(timeline, "start_from", { ticket }, "Starting from that step");
      await context.save();
    }
  });
}
