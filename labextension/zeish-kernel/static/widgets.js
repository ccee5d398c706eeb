// Draws the widgets that ipywidgets would leave missing: after a redo, and after a reload with a slow kernel.

import { Panel } from "./lab.js";

/** @import { CodeCell } from "@jupyterlab/cells" */
/** @import { IRenderMime } from "@jupyterlab/rendermime" */
/** @import { NotebookPanel } from "@jupyterlab/notebook" */
/** @import { Timeline } from "./timeline.js" */

const VIEW = "application/vnd.jupyter.widget-view+json";
const ERROR_CLASS = "jupyter-widgets";
const GATHER_MS = 200; // longer than ipywidgets waits between two looks for a model

/**
 * Each output that shows a widget.
 * @param {NotebookPanel} notebook
 */
function* widgetOutputs(notebook) {
  for (const cell of /** @type {CodeCell[]} */ (notebook.content.widgets)) {
    for (const [index, output] of (cell.outputArea?.widgets ?? []).entries()) {
      const model = cell.model.outputs.get(index);
      const view = /** @type {{model_id?: unknown} | undefined} */ (model?.data[VIEW]);
      if (view && typeof view === "object" && output instanceof Panel) {
        yield { model, view, renderer: /** @type {IRenderMime.IRenderer} */ (output.widgets.at(-1)) };
      }
    }
  }
}

/**
 * @param {IRenderMime.IRenderer} renderer
 * @param {IRenderMime.IMimeModel} model
 */
function draw(renderer, model) {
  renderer.show();
  renderer.removeClass(ERROR_CLASS);
  renderer.renderModel(model);
}

/**
 * An output looks for its model for two seconds. If that arrives just after the last look, it shows an error for good.
 * @param {NotebookPanel} notebook
 */
export function redrawLateWidgets(notebook) {
  const arrived = new Set();
  let timer = 0;

  function redraw() {
    for (const { model, view, renderer } of widgetOutputs(notebook)) {
      if (arrived.has(view.model_id) && renderer.hasClass(ERROR_CLASS)) {
        draw(renderer, model);
      }
    }
  }

  notebook.sessionContext.iopubMessage.connect((_, { header, content }) => {
    const { comm_id: id, data } = /** @type {{comm_id: string, data?: {states?: object, state?: object}}} */ (
      content
    );
    // A page asks for all states at once, and after four seconds for each by itself.
    const ids = Object.hasOwn(data?.state ?? {}, "_model_name") ? [id] : Object.keys(data?.states ?? {});
    if (header.msg_type === "comm_msg" && ids.length) {
      ids.forEach((one) => arrived.add(one));
      clearTimeout(timer);
      timer = setTimeout(redraw, GATHER_MS);
    }
  });
}

/**
 * An output loses its widget when an undo closes that, and nothing would draw it again when a redo opens it.
 * @param {Timeline} timeline
 */
export function redrawReopenedWidgets(timeline) {
  const notebook = timeline.notebook;
  /** @type {WeakMap<object, unknown>} ipywidgets erases an output's id when its widget closes */
  const ids = new WeakMap();
  const opened = new Set();
  let [timer, last] = [0, ""];

  function redraw() {
    for (const { model, view, renderer } of widgetOutputs(notebook)) {
      if (opened.has(view.model_id || ids.get(model))) {
        view.model_id ||= ids.get(model);
        draw(renderer, model);
      }
    }
    opened.clear();
  }

  /** @type {(_: unknown, news: import("@jupyterlab/services").Kernel.IAnyMessageArgs) => void} */
  function hear(_, { msg }) {
    // This signal comes before the message is acted on. A restore closes many comms in a row.
    const [before, now] = [last, (last = msg.header.msg_type)];
    if (now === "comm_close" && before !== now) {
      for (const { model, view } of widgetOutputs(notebook)) {
        ids.set(model, view.model_id || ids.get(model));
      }
    }
  }

  timeline.changed.connect(() => timeline.kernel?.anyMessage.connect(hear));
  notebook.sessionContext.iopubMessage.connect((_, { header, metadata, content }) => {
    if (header.msg_type === "comm_open" && metadata.zeish_reopened) {
      opened.add(/** @type {{comm_id: string}} */ (content).comm_id);
      clearTimeout(timer);
      timer = setTimeout(redraw, GATHER_MS);
    }
  });
}
