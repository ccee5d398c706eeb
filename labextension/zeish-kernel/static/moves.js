// Takes the machine to another state, and asks first where that would cost something.

import { Dialog, Notification, showDialog } from "./lab.js";
import { cause } from "./words.js";

/** @import { Timeline } from "./timeline.js" */

export const NOTICE_MS = 8000;
const QUESTIONS = {
  stop: ["Stop the running cell?", "Stop and Go"],
  replay: ["Replay cells to get there?", "Replay"],
};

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
 * @param {Move} op
 * @param {Record<string, unknown>} fields
 * @param {string} doing As in "Undoing".
 * @returns {Promise<Moved | undefined>} Unless it didn't happen.
 */
export async function move(timeline, op, fields, doing) {
  try {
    let answer;
    while ((answer = await attempt(timeline, op, fields, doing)).asks) {
      const [title, label] = QUESTIONS[answer.asks];
      if (!(await confirm(title, answer.text, label))) {
        return;
      }
      fields = { ...fields, [answer.asks]: true };
    }
    if (answer.done) {
      Notification.info(answer.done, { autoClose: NOTICE_MS });
    }
    if (answer.caveat) {
      Notification.warning(answer.caveat, { autoClose: false });
    }
    return answer;
  } catch (error) {
    await report(error);
  }
}

/**
 * @param {Timeline} timeline
 * @param {Move} op
 * @param {Record<string, unknown>} fields
 * @param {string} doing
 */
async function attempt(timeline, op, fields, doing) {
  const toast = Notification.emit(`${doing}…`, "in-progress", { autoClose: 600_000 });
  timeline.moving = true;
  timeline.changed.emit();
  // JupyterLab runs no cell while it thinks that one waits in input(). The notebook can show the move
  // before its answer comes, and the cell can still ask until it is stopped: hence twice.
  const unblock = () => fields.stop && timeline.kernel?.removeInputGuard();
  try {
    unblock();
    return await timeline.ask(op, fields);
  } finally {
    unblock();
    Notification.dismiss(toast);
    timeline.moving = false;
    timeline.changed.emit();
  }
}
