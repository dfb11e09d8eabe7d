/** What a view can ask of a running workbench. A saved trace has none. */

import { Changes } from "./trace";

/** A row of the log. Each cell is its text, and what it is sorted by. */
export interface LogRow {
  id: string;
  hasConfig: boolean;
  note: string;
  cells: Record<string, [string, string | number | null]>;
}

export interface Questions {
  rows: [{ whole: boolean }, { rows: LogRow[]; total: number; plots: string[]; problem: string }];
  plot: [{ name: string; ids: string[] }, string];
  texts: [{ id: string }, { config: string; code: string }];
}

export interface Live {
  decide(changes: Changes): void;
  load(id: string): void;
  ask<K extends keyof Questions>(about: K, question: Questions[K][0]): Promise<Questions[K][1]>;
}

export interface Status {
  /** The trace is of an earlier config. */
  isStale: boolean;
  /** The parts that take long to make are still to come. */
  isPartial: boolean;
  /** The kernel has been restarted or shut down. */
  hasEnded: boolean;
  /** It goes up when the log has new rows. */
  measurements: number;
}
