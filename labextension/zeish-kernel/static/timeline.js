// One notebook's timeline, kept up to date from its kernel's host.

import { KernelMessage, Signal } from "./lab.js";
import { cause } from "./words.js";

/** @import { NotebookPanel } from "@jupyterlab/notebook" */
/** @import { Kernel } from "@jupyterlab/services" */

/** Run All changes the timeline far more often than a person can read it. */
const PAUSE_MS = 250;
const RETRY_MS = 5000;

/** @param {number} milliseconds */
export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/**
 * A hidden page asks nothing, since a hub's proxy takes any traffic for a user at work.
 * @param {string | undefined} version Of the last answer, if there was one.
 */
async function pause(version) {
  await sleep(version ? PAUSE_MS : RETRY_MS);
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

/**
 * Its kernelspec tells at once. A kernel that the default provisioner put in a machine tells when it answers.
 * @param {Kernel.IKernelConnection} kernel
 */
async function isOurs(kernel) {
  const provisioner = /** @type {any} */ ((await kernel.spec)?.metadata?.kernel_provisioner);
  const features = async () => /** @type {string[] | undefined} */ ((await kernel.info).supported_features);
  return provisioner?.provisioner_name === "zeish" || Boolean((await features())?.includes("zeish"));
}

export class Timeline {
  /** @type {import("@lumino/signaling").Signal<Timeline, void>} */
  changed = new Signal(this);
  /**
   * Null unless the notebook's kernel is one of ours.
   * @type {Kernel.IKernelConnection | null}
   */
  kernel = null;
  /** @type {Answers["watch"] | null} */
  state = null;
  /** @type {Answers["held"] | null} */
  held = null;
  /** Why there is no state. */
  problem = "";
  /** @type {Map<string, Step>} */
  steps = new Map();
  /**
   * The steps that have led to the present.
   * @type {Set<string>}
   */
  branch = new Set();
  /** A move to another state is under way. */
  moving = false;
  #watcher = {};

  /** @param {NotebookPanel} notebook */
  constructor(notebook) {
    this.notebook = notebook;
    const session = notebook.sessionContext;
    session.kernelChanged.connect(() => this.#follow());
    // A request is lost with its connection, and with a kernel that restarts.
    session.connectionStatusChanged.connect((_, status) => status === "connected" && this.#follow());
    session.statusChanged.connect((_, status) => status === "starting" && this.#follow());
    notebook.disposed.connect(() => (this.#watcher = {}));
    this.#follow();
  }

  /**
   * Only the host sees the request, and only its reply on the control channel is read.
   * @template {keyof Answers} Op
   * @param {Op} op
   * @param {Record<string, unknown>} fields
   * @returns {Promise<Answers[Op]>}
   */
  ask(op, fields = {}) {
    const kernel = this.kernel;
    return new Promise((resolve, reject) => {
      if (!kernel) {
        throw new Error("This notebook has no zeish kernel.");
      }
      const request = { msgType: "zeish_request", channel: "control", content: { op, ...fields } };
      const message = KernelMessage.createMessage(
        /** @type {any} */ ({ ...request, session: kernel.clientId }),
      );
      const future = kernel.sendControlMessage(/** @type {any} */ (message), true);
      future.done.catch(() => reject(new Error("The kernel went away before it answered.")));
      future.onReply = (reply) => {
        const content = /** @type {any} */ (reply.content);
        if (content.status === "ok") {
          resolve(content.value);
        } else {
          reject(new Error(content.evalue));
        }
        future.dispose(); // no idle follows
      };
    });
  }

  async #follow() {
    const watcher = (this.#watcher = {});
    const kernel = this.notebook.sessionContext.session?.kernel;
    if (kernel !== this.kernel) {
      this.kernel = this.held = null;
      this.#take(null);
    }
    if (!kernel || !(await isOurs(kernel).catch(() => false)) || watcher !== this.#watcher) {
      return;
    }
    this.kernel = kernel;
    this.changed.emit();
    this.#followHeld(watcher);
    for (let version; watcher === this.#watcher; await pause(version)) {
      /** @type {Answers["watch"] | string} */
      const answer = await this.ask("watch", { version }).catch(cause);
      version = typeof answer === "string" ? undefined : answer.version;
      if (watcher === this.#watcher) {
        this.#take(answer);
      }
    }
  }

  /** @param {object} watcher */
  async #followHeld(watcher) {
    for (let version; watcher === this.#watcher; await pause(version)) {
      /** @type {Answers["held"] | null} */
      const held = await this.ask("held", { version }).catch(() => null);
      if (watcher === this.#watcher && held?.version !== this.held?.version) {
        this.held = held;
        this.changed.emit();
      }
      version = held?.version;
    }
  }

  /** @param {Answers["watch"] | string | null} answer */
  #take(answer) {
    this.problem = typeof answer === "string" ? answer : "";
    this.state = typeof answer === "string" ? null : answer;
    this.steps = new Map(this.state?.steps.map((step) => [step.id, step]));
    this.branch = new Set();
    for (let step = this.here; step; step = this.steps.get(step.parent ?? "")) {
      this.branch.add(step.id);
    }
    this.changed.emit();
  }

  get here() {
    return this.steps.get(this.state?.here ?? "");
  }
}
