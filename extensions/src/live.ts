/** The page's side of a `wb.Workbench`. `workbench/ui/page.py` is the kernel's. */

import type { AnyModel } from "@anywidget/types";
import { useSyncExternalStore } from "react";
import { Choice, parseTrace, Trace } from "./trace";

/** A row of the log. Each cell is its text, and what it is sorted by. */
export interface LogRow {
  id: string;
  hasConfig: boolean;
  isConfirmed: boolean;
  note: string;
  cells: Record<string, [string, string | number | null]>;
}

export interface Questions {
  rows: [{ whole: boolean }, { rows: LogRow[]; total: number; plots: string[]; problem: string }];
  plot: [{ name: string; ids: string[] }, string];
  texts: [{ id: string }, { config: string; code: string }];
  saved: [object, Record<string, string>];
}

/** The time of a line or a loop. One with no `time` is an estimate of the work. */
export interface Spent {
  share: number;
  /** It shares a kernel, so its own time is not known. These are the most that it can have. */
  isBound?: boolean;
  time?: string;
  detail?: string | null;
  tape?: string | null;
}

/** A gradient's time, and the least that each of its three needs would take. */
export interface Roof {
  name: string;
  time: string;
  seconds: number;
  arithmetic: number;
  traffic: number;
  chain: number;
}

export interface Both {
  ours: Spent | null;
  jax: Spent | null;
}

export interface Placed {
  source: number | null;
  place: string;
  text: string;
}

export type Findings = {
  /** That the result is not finite, until it is known why. */
  warning?: string;
} & (
  | { state: "waiting" | "none" }
  | { state: "held"; why: string }
  | {
      state: "done";
      verdict: string;
      advice: string | null;
      lines: (Placed & Both)[];
      loops: Both[];
      nan: (Placed & { heading: string; what: string; whose: string }) | null;
      roofline: Roof[];
    }
);

export interface Control {
  key: string;
  name: string;
  help: string;
  detail: string;
  choices: Choice[];
  default: Choice | null;
  manual: Choice | null;
  tuned: Choice | null;
  /** The gains are of the first of these over the second. */
  compared: [Choice | null, Choice | null];
  estimated: string | null;
  measured: string | null;
}

export interface ControlGroup {
  title: string;
  source: number | null;
  loop: number | null;
  rows: Control[];
}

export interface Options {
  passes: string;
  strategy: string;
  schedule: string;
  device: string;
  budget: number;
  path: string;
  rivals: string[];
}

const SHARED = {
  number: 0,
  is_stale: true,
  is_partial: true,
  outdated: "",
  findings: { state: "waiting" } as Findings,
  controls: {} as { groups?: ControlGroup[] },
  offers: {} as Record<"passes" | "strategy" | "schedule" | "device" | "rivals", string[]>,
  options: {} as Options,
  python: "",
  can_undo: false,
  running: "",
  progress: {} as { spent?: number; budget?: number },
  is_waiting: false,
  status: "",
  failure: {} as { heading?: string; details?: string },
  measurements: 0,
  results: [] as LogRow[],
  saves: 0,
  prompt: {} as { text?: string; label?: string; command?: string },
};

export type State = typeof SHARED & {
  /** Null until the first has come. */
  trace: Trace | Error | null;
  /** The kernel has been restarted or shut down. */
  hasEnded: boolean;
  /** The loop whose controls were last asked for. */
  revealed?: { loop: number };
};

interface Reply {
  token?: string;
  answer?: never;
  error?: string;
}

/** A kernel that has not answered Stop by now is too busy to read it. */
const PATIENCE_MS = 1500;

export class Live {
  state: State;
  /** What the host does to interrupt the kernel, if it can. */
  interrupt?: () => void;
  /** What the host does once the kernel has been given work. */
  afterSending?: () => void;
  private readonly listeners = new Set<() => void>();
  private readonly waiting = new Map<string, (reply: Reply) => void>();
  /** What has been chosen here, and is not yet in the kernel's state. */
  private pending: Partial<Options> = {};

  constructor(private readonly model: AnyModel) {
    const trace = () => (model.get("trace") ? parseTrace(model.get("trace")) : null);
    const keys = Object.keys(SHARED);
    const shared = () => Object.fromEntries(keys.map((key) => [key, model.get(key)]));
    this.state = { ...SHARED, ...shared(), trace: trace(), hasEnded: false };
    const changed = () => this.update({ ...shared(), options: this.state.options });
    keys.forEach((key) => model.on(`change:${key}`, changed));
    model.on("change:options", () => this.mergeOptions());
    model.on("change:trace", () => this.update({ trace: trace() }));
    model.on("msg:custom", (reply: Reply) => this.waiting.get(reply.token ?? "")?.(reply));
  }

  /** What a notebook kept of one. */
  static saved(state: Record<string, unknown>): Live {
    const known: Record<string, unknown> = { ...SHARED, is_stale: false, ...state };
    const live = new Live({ get: (key: string) => known[key], on() {} } as unknown as AnyModel);
    live.update({ hasEnded: true });
    return live;
  }

  readonly subscribe = (listener: () => void) => {
    this.listeners.add(listener);
    return () => void this.listeners.delete(listener);
  };

  update(changes: Partial<State>): void {
    this.state = { ...this.state, ...changes };
    this.listeners.forEach((listener) => listener());
  }

  private send(message: object): void {
    this.model.send(message);
    this.afterSending?.();
  }

  command(command: string): void {
    this.send({ command });
    if (command === "stop") {
      const isUnread = () => this.state.is_waiting && !this.state.status.startsWith("Stop");
      setTimeout(() => isUnread() && this.state.running && this.interruptOrAsk(), PATIENCE_MS);
    }
  }

  private interruptOrAsk(): void {
    if (this.interrupt) {
      this.interrupt();
    } else {
      this.update({ status: "A cell is waiting. Interrupt the kernel to stop the search." });
    }
  }

  /**
   * This is a message, as a command is, so the two arrive in order. A change to the model is held
   * back while the kernel is busy with an earlier one, and a command would overtake it.
   */
  choose(options: Partial<Options>): void {
    this.pending = { ...this.pending, ...options };
    this.update({ options: { ...this.state.options, ...options } });
    this.send({ choose: options });
  }

  /** The kernel's options, except those that it has yet to hear of. */
  private mergeOptions(): void {
    const known = this.model.get("options");
    const differs = ([key, value]: [string, unknown]) => String(known[key]) !== String(value);
    this.pending = Object.fromEntries(Object.entries(this.pending).filter(differs));
    this.update({ options: { ...known, ...this.pending } });
  }

  /** Null makes a decision automatic. */
  decide(changes: Record<string, Choice | null>): void {
    this.send({ decide: changes });
  }

  load(id: string): void {
    this.send({ load: id });
  }

  ask<K extends keyof Questions>(about: K, question: Questions[K][0]): Promise<Questions[K][1]> {
    // Another tab may have the same workbench open, and gets the answer too.
    const token = crypto.getRandomValues(new Uint32Array(2)).join();
    return new Promise((resolve, reject) => {
      this.waiting.set(token, ({ answer, error }) => {
        this.waiting.delete(token);
        return answer === undefined ? reject(new Error(error)) : resolve(answer);
      });
      this.send({ token, question: { about, ...question } });
    });
  }
}

export const useLive = (live: Live) => useSyncExternalStore(live.subscribe, () => live.state);
