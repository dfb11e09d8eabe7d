/** The lines of a program as a tree that folds. The text and the graph share it. */

import { counted, Line } from "../trace";

export interface Branch {
  key: string;
  /** Its rows, from `start` up to `end`. */
  start: number;
  end: number;
  /** A block, which only stands for a long run of lines, has no line of its own. */
  line?: Line;
  label: string;
  children: Branch[];
}

/** A region with more lines than this is shown in blocks. */
const LONGEST_RUN = 150;
const BLOCK = 50;
/** Regions start open, from the outside in, while no more lines than this are shown. */
const FIRST_SHOWN = 220;

const depthOf = (line: Line) => line.text.length - line.text.trimStart().length;

export function outline(lines: Line[]): Branch[] {
  let row = 0;
  const siblings = (depth: number): Branch[] => {
    const found: Branch[] = [];
    while (row < lines.length && depthOf(lines[row]) >= depth) {
      const [start, line] = [row, lines[row++]];
      const children = siblings(depthOf(line) + 1);
      found.push({ key: `r${start}`, start, end: row, line, label: line.text.trim(), children });
    }
    return found.length > LONGEST_RUN ? inBlocks(found) : found;
  };
  return siblings(0);
}

function inBlocks(run: Branch[]): Branch[] {
  const blocks: Branch[] = [];
  for (let k = 0; k < run.length; k += BLOCK) {
    const children = run.slice(k, k + BLOCK);
    const [start, end] = [children[0].start, children[children.length - 1].end];
    const label = `${counted(end - start, "line")}, from line ${start + 1}`;
    blocks.push({ key: `b${start}-${end}`, start, end, label, children });
  }
  return blocks.length > BLOCK ? inBlocks(blocks) : blocks;
}

/** In a program that has segments marked, only the regions with one in them start open. */
export function firstOpen(lines: Line[], roots: Branch[]): Set<string> {
  const hasSegment = (own: Line[]) => own.some(({ segment }) => segment !== undefined);
  const isWanted = ({ start, end }: Branch) =>
    !hasSegment(lines) || hasSegment(lines.slice(start, end));
  const [open, queue] = [new Set<string>(), [...roots]];
  let shown = 0;
  for (const branch of queue) {
    const isGenerated = ["segment", "forward"].includes(branch.line?.kind ?? "");
    const fits = branch.line && !isGenerated && shown + branch.children.length <= FIRST_SHOWN;
    if (branch.children.length && ((fits && isWanted(branch)) || roots.includes(branch))) {
      open.add(branch.key);
      shown += branch.children.length;
      queue.push(...branch.children);
    }
  }
  return open;
}

/** The keys that must be open for a row to be seen. */
export function around(branches: Branch[], row: number): string[] {
  const outer = branches.find(({ start, end }) => start <= row && row < end);
  return !outer || (outer.line && outer.start === row)
    ? []
    : [outer.key, ...around(outer.children, row)];
}

export const isPhi = (line?: Line) => ["phi", "entry", "exit"].includes(line?.kind ?? "");
export const isActive = (line?: Line) => !!line?.defines.some((name) => name.endsWith("*"));
