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
  outcome: "running" | "ok" | "error" | "stopped";
  began: number;
  saved: boolean;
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
}

interface Moved {
  /** It didn't move, and needs consent to this first. */
  asks?: "stop" | "replay";
  text: string;
  /** How the state that it reached may differ from the one that was asked for. */
  caveat?: string;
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
  };
  status: {
    vmm?: string;
    vmm_version: string;
    emulated: boolean;
    memory: number;
    memory_used: number | null;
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
  name: object;
  delete: object;
  undo: Moved;
  redo: Moved;
  rewind: Moved;
  restore: Moved;
}
