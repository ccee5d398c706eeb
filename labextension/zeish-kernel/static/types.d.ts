// The module federation interface, and what zeish_kernel/panel/ answers.

interface SharedVersion {
  loaded?: boolean;
  get(): Promise<() => unknown>;
}

interface Container {
  shared: Record<string, Record<string, SharedVersion>>;
  init(shared: Container["shared"]): void;
  get(): Promise<() => unknown>;
}

interface Window {
  _JUPYTERLAB: Record<string, Container>;
}

interface Step {
  id: string;
  parent: string | null;
  kind: "start" | "cell" | "restart" | "clone" | "snapshot";
  count: number;
  label: string;
  cell: string;
  /** For a cell that a replay ran, the step in which the user did. */
  repeats: string;
  /** A replay ran it, and it isn't known to have done the same as the first time. */
  differs: boolean;
  /** The id and the count of each cell that ran in its state, and was no step. */
  passed: [string, number][];
  /** If a clone of the notebook took it, the name of its work. */
  branch: string;
  outcome: "running" | "ok" | "error" | "stopped";
  /** It ended by going to another state. */
  moved: boolean;
  began: number;
  /** When its page sent it, by that one's clock. */
  asked: number;
  ended: number;
  /** When a kernel ended in its state, or 0. */
  left_off: number;
  /** Its snapshot's id, if it has one. */
  saved: string;
  removable: boolean;
  bytes: number;
  names: string[];
}

interface Change {
  name: string;
  verb: "added" | "removed" | "changed";
  detail: string;
}

interface Differences {
  variables: Change[];
  files: Change[];
  packages: Change[];
  notes: string[];
}

interface ForkResult {
  index: number;
  item: string;
  ending: "done" | "failed" | "stopped";
  value: string;
  seconds: number;
  snapshot: string;
  fields: Record<string, string>;
}

interface Offer {
  time: number;
  where: string;
  kept: boolean;
}

type Move = "undo" | "redo" | "rewind" | "restore" | "resume" | "skip" | "start_from";

interface Moved {
  /** It didn't move, and needs consent to this first. */
  asks?: "stop" | "replay";
  text: string;
  /** How the state that it reached may differ from the one that was asked for. */
  caveat?: string;
  done?: string;
  /** For `skip`: the step of each cell that needn't run. An empty cell has none. */
  steps?: (string | null)[];
}

interface HeldGroup {
  id: string;
  path: string;
  verb: "add" | "change" | "delete";
  why: string;
  count: number;
}

interface Answers {
  held: { version: string; count: number; groups: HeldGroup[]; mode: string; root: string };
  held_diff: { text: string };
  held_apply: object;
  held_discard: object;
  held_grant: object;
  watch: {
    version: string;
    steps: Step[];
    here: string;
    can_undo: boolean;
    can_redo: boolean;
    autosnapshot: string;
    offer: Offer | null;
  };
  status: {
    vmm?: string;
    vmm_version: string;
    emulated: boolean;
    memory: number;
    memory_used: number | null;
    asleep: boolean;
  };
  help: { introduction: string; magics: [string, string][] };
  code: { code: string; message: string };
  search: { steps: string[] };
  inspect: {
    variables: { name: string; type: string; shape: string; preview: string }[];
    since: string | null;
    changes: Differences | null;
  };
  compare: Differences;
  fork: { results: ForkResult[]; summary: string; into: string };
  output: {
    count: number;
    running: boolean;
    version: number;
    outputs?: { kind: string; content: any; note: boolean }[];
    cut?: boolean;
  };
  /** With `text`, the name is in use, and nothing has changed. */
  name: { text?: string };
  cells: { cells: string[] };
  delete_branch: object;
  share: { ticket: string };
  start_from: Moved;
  terminal: { line: string };
  decline: object;
  resume: Moved;
  skip: Moved;
  delete: object;
  undo: Moved;
  redo: Moved;
  rewind: Moved;
  restore: Moved;
}
