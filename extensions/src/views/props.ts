import { Live, Status } from "../live";
import { Line, Trace } from "../trace";

export interface ViewProps {
  trace: Trace;
  live?: Live;
  status?: Status;
}

export const textOf = (lines: Line[]) => lines.map((line) => line.text).join("\n");

/** Why a part of the trace that takes long to make is not there. */
export function whyMissing(what: string, status?: Status): string {
  return status?.isPartial && !status.hasEnded
    ? `Working out ${what}…`
    : `This trace leaves out ${what}.`;
}
