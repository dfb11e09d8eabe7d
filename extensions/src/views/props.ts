import { Live, State } from "../live";
import { Line, OwnLoop, Trace } from "../trace";

/** What another view has asked this one to show. Each request is a new object. */
export interface Target {
  loop: OwnLoop;
}

export interface ViewProps {
  trace: Trace;
  /** A saved trace has neither, and one whose kernel has ended has no `live`. */
  live?: Live;
  state?: State;
  isShown: boolean;
  target?: Target;
  go(view: "IR" | "Phi-calculus" | "Derivation", target: Target): void;
}

export const textOf = (lines: Line[]) => lines.map((line) => line.text).join("\n");

/** Why a part of the trace that takes long to make is not there. */
export function whyMissing(what: string, state?: State): string {
  return state?.is_partial && !state.hasEnded
    ? `Working out ${what}…`
    : `This trace leaves out ${what}.`;
}
