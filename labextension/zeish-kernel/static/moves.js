// Takes the machine to another state, and asks first where that would cost something.

import { Dialog, Notification, showDialog } from "./lab.js";
import { cause } from "./words.js";

/** @import { Timeline } from "./timeline.js" */

/**
 * @param {string} title
 * @param {string} body
 * @param {string} label
 */
export async function confirm(title, body, label) {
  const buttons = [Dialog.cancelButton(), Dialog.warnButton({ label })];
  return (await showDialog({ title, body, buttons, defaultButton: 0 })).button.accept;
}

/** @param {unknown} error */
export function report(error) {
  return showDialog({ title: "That didn't work", body: cause(error), buttons: [Dialog.okButton()] });
}

/**
 * @param {Timeline} timeline
 * @param {"undo" | "redo" | "rewind" | "restore"} op
 * @param {Record<string, unknown>} fields
 * @param {string} doing As in "Undoing".
 */
export async function move(timeline, op, fields, doing) {
  const running = timeline.state?.steps.some((step) => step.outcome === "running");
  const stops = "The running cell is stopped, and those that wait behind it don't run.";
  if (running && !(await confirm("Stop the running cell?", stops, "Stop and Go"))) {
    return;
  }
  try {
    const { offer } = await attempt(timeline, op, fields, doing);
    if (offer && (await confirm("Replay cells to get there?", offer, "Replay"))) {
      await attempt(timeline, op, { ...fields, replay: true }, "Replaying");
    }
  } catch (error) {
    await report(error);
  }
}

/**
 * @param {Timeline} timeline
 * @param {"undo" | "redo" | "rewind" | "restore"} op
 * @param {Record<string, unknown>} fields
 * @param {string} doing
 */
async function attempt(timeline, op, fields, doing) {
  const toast = Notification.emit(`${doing}…`, "in-progress", { autoClose: 600_000 });
  timeline.moving = true;
  timeline.changed.emit();
  try {
    return await timeline.ask(op, fields);
  } finally {
    Notification.dismiss(toast);
    timeline.moving = false;
    timeline.changed.emit();
  }
}
