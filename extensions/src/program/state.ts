/** What the panes of one program share: its folds, and what is hovered or selected. */

import { useMemo, useState } from "react";
import { Line } from "../trace";
import { around, Branch, firstOpen, outline } from "./outline";

export type Focus = { start: number; end: number } | { source: number } | { segment: number };

export interface Marks {
  rows: Set<number>;
  /** The rows that define what a marked row uses, or use what it defines. */
  related: Set<number>;
  sources: Set<number>;
  segments: Set<number>;
}

export interface Program {
  lines: Line[];
  roots: Branch[];
  open: Set<string>;
  marks: Marks;
  selected: Focus | null;
  toggle(key: string): void;
  reveal(row: number): void;
  /** The handlers that make an element hover and select something. */
  pointing(focus: Focus): { onMouseEnter(): void; onMouseLeave(): void; onClick(): void };
}

export function useProgram(lines: Line[]): Program {
  const roots = useMemo(() => outline(lines), [lines]);
  const [open, setOpen] = useState(() => firstOpen(lines, roots));
  const [hovered, hover] = useState<Focus | null>(null);
  const [selected, select] = useState<Focus | null>(null);
  const focus = hovered ?? selected;
  return {
    lines,
    roots,
    open,
    selected,
    marks: useMemo(() => marksOf(lines, focus), [lines, focus]),
    toggle(key) {
      const next = new Set(open);
      setOpen(next.delete(key) ? next : next.add(key));
      hover(null);
    },
    reveal(row) {
      const closed = around(roots, row).filter((key) => !open.has(key));
      setOpen(closed.length ? new Set([...open, ...closed]) : open);
      select({ start: row, end: row + 1 });
      hover(null);
    },
    pointing: (own) => ({
      onMouseEnter: () => hover(own),
      onMouseLeave: () => hover(null),
      onClick: () => select(JSON.stringify(own) === JSON.stringify(selected) ? null : own),
    }),
  };
}

function has(focus: Focus, line: Line, row: number): boolean {
  if ("source" in focus) {
    return line.source === focus.source;
  }
  return "segment" in focus
    ? line.segment === focus.segment
    : focus.start <= row && row < focus.end;
}

export const firstRow = (lines: Line[], focus: Focus) =>
  lines.findIndex((line, row) => has(focus, line, row));

function marksOf(lines: Line[], focus: Focus | null): Marks {
  const rows = lines.flatMap((line, row) => (focus && has(focus, line, row) ? [row] : []));
  const [only] = rows.length === 1 ? rows : [];
  const users = lines.flatMap((line, row) => (line.uses.some(([k]) => k === only) ? [row] : []));
  const sources = rows.flatMap((row) => lines[row].source ?? []);
  return {
    rows: new Set(rows),
    related: new Set([...users, ...(lines[only]?.uses.map(([row]) => row) ?? [])]),
    sources: new Set(focus && "source" in focus ? [focus.source] : sources),
    segments: new Set(rows.flatMap((row) => lines[row].segment ?? [])),
  };
}

/** The class of something that stands for the rows from `start` up to `end`. */
export function markOf(marks: Marks, start: number, end: number): string {
  const holds = (rows: Set<number>) =>
    end === start + 1 ? rows.has(start) : [...rows].some((row) => start <= row && row < end);
  return holds(marks.rows) ? "phi-marked" : holds(marks.related) ? "phi-related" : "";
}

export const colourOf = (segment?: number) =>
  segment === undefined ? "" : `phi-coloured phi-colour-${segment % 6}`;
