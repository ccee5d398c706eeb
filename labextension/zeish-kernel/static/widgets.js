// An output loses its widget when an undo closes that, and nothing would draw it again when a redo opens it.

import { Panel } from "./lab.js";

/** @import { CodeCell } from "@jupyterlab/cells" */
/** @import { IRenderMime } from "@jupyterlab/rendermime" */
/** @import { Timeline } from "./timeline.js" */

const VIEW = "application/vnd.jupyter.widget-view+json";
const GATHER_MS = 200;

/**
 * @param {CodeCell} cell
 * @param {Set<unknown>} comms
 */
function redraw(cell, comms) {
  cell.outputArea.widgets.forEach((output, index) => {
    const model = cell.model.outputs.get(index);
    const view = /** @type {{model_id?: unknown} | undefined} */ (model?.data[VIEW]);
    if (view && comms.has(view.model_id) && output instanceof Panel) {
      const renderer = /** @type {IRenderMime.IRenderer} */ (output.widgets.at(-1));
      renderer.show();
      renderer.removeClass("jupyter-widgets"); // the style of its error
      renderer.renderModel(model);
    }
  });
}

/** @param {Timeline} timeline */
export function redrawReopenedWidgets(timeline) {
  const opened = new Set();
  let timer = 0;
  timeline.notebook.sessionContext.iopubMessage.connect((_, message) => {
    if (timeline.kernel && message.header.msg_type === "comm_open" && message.metadata.zeish_reopened) {
      opened.add(/** @type {{comm_id: string}} */ (message.content).comm_id);
      clearTimeout(timer);
      timer = setTimeout(() => {
        for (const cell of timeline.notebook.content.widgets) {
          if (cell.model.type === "code") {
            redraw(/** @type {CodeCell} */ (cell), opened);
          }
        }
        opened.clear();
      }, GATHER_MS);
    }
  });
}
