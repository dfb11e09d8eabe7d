/** The source and the SSA text of a program. */

import { ReactNode, useEffect, useRef } from "react";
import { Coloured } from "../parts/Coloured";
import { classes } from "../parts/common";
import { Split, useWidth } from "../parts/Split";
import { counted, Trace } from "../trace";
import { Branch, isActive } from "./outline";
import { colourOf, markOf, Program } from "./state";

/** Three panes: side by side where there is room, and else the first above the others. */
export function Panes({ children: [first, ...rest] }: { children: ReactNode[] }) {
  const [frame, width] = useWidth();
  return (
    <div ref={frame} className="phi-panes">
      <Split isStacked={width < 1100} sizes={[30, 70]}>
        {first}
        <Split sizes={[50, 50]}>{rest}</Split>
      </Split>
    </div>
  );
}

/** A pane that scrolls to its marks when the selection changes, and leaves the page where it is. */
export function Pane(props: { name: string; program: Program; children: ReactNode }) {
  const pane = useRef<HTMLDivElement>(null);
  useEffect(() => {
    const wanted = props.program.selected ? ".phi-marked" : ".phi-coloured";
    const [outer, mark] = [pane.current, pane.current?.querySelector(wanted)];
    if (outer && mark && !outer.matches(":hover")) {
      const top = mark.getBoundingClientRect().top - outer.getBoundingClientRect().top;
      if (top < 0 || top > outer.clientHeight - 20) {
        outer.scrollTop += top - outer.clientHeight / 3;
      }
    }
  }, [props.program.selected]);
  return (
    <div ref={pane} className={`phi-pane phi-${props.name}`}>
      <div className="phi-wide">{props.children}</div>
    </div>
  );
}

export function Source({ trace, program }: { trace: Trace; program: Program }) {
  const segments = new Map<number, Set<number>>();
  for (const { source, segment } of program.lines) {
    if (source !== undefined && segment !== undefined) {
      segments.set(source, (segments.get(source) ?? new Set<number>()).add(segment));
    }
  }
  return (
    <Pane name="source" program={program}>
      {trace.sources.length === 0 && <p className="phi-quiet">No source was found.</p>}
      {trace.sources.map(({ file, line, text }, source) => {
        const [before, own] = [trace.sources[source - 1], [...(segments.get(source) ?? [])]];
        const isMarked = program.marks.sources.has(source);
        return (
          <div key={source}>
            {before?.file !== file && <div className="phi-file">{file}</div>}
            {before?.file === file && before.line < line - 1 && <div className="phi-number">⋮</div>}
            <div
              className={classes("phi-line", colourOf(own[0]), isMarked && "phi-marked")}
              {...program.pointing({ source })}
            >
              <span className="phi-number">{line}</span>
              {segments.size > 0 && <Chips segments={own} />}
              <Coloured text={text} />
            </div>
          </div>
        );
      })}
    </Pane>
  );
}

function Chips({ segments }: { segments: number[] }) {
  const shown = segments.length > 3 ? segments.slice(0, 2) : segments;
  return (
    <span className="phi-chips" title={segments.map((k) => `segment_${k + 1}`).join(", ")}>
      {shown.map((segment) => (
        <Chip key={segment} segment={segment} />
      ))}
      {shown.length < segments.length && `+${segments.length - shown.length}`}
    </span>
  );
}

export function Chip({ segment }: { segment: number }) {
  return <span className={`phi-chip ${colourOf(segment)}`}>{segment + 1}</span>;
}

export function Listing({ program }: { program: Program }) {
  const rows = (branch: Branch, depth: number): ReactNode => {
    const { key, start, line, children } = branch;
    const isOpen = program.open.has(key);
    const end = isOpen ? start + (line ? 1 : 0) : branch.end;
    return [
      <div
        key={key}
        className={classes(
          "phi-line",
          markOf(program.marks, start, end),
          isActive(line) && "phi-active",
        )}
        style={{ paddingLeft: `${1.2 * depth}em` }}
        {...program.pointing({ start, end })}
      >
        {children.length ? (
          <button
            className="phi-fold"
            aria-label={isOpen ? "Fold" : "Unfold"}
            onClick={(event) => (event.stopPropagation(), program.toggle(key))}
          >
            {isOpen ? "▾" : "▸"}
          </button>
        ) : (
          <span className="phi-fold" />
        )}
        <Coloured text={branch.label} isLowLevel />
        {line && children.length > 0 && !isOpen && (
          <span className="phi-quiet"> {counted(branch.end - start - 1, "line")} folded</span>
        )}
      </div>,
      isOpen && children.map((child) => rows(child, depth + 1)),
    ];
  };
  return (
    <Pane name="listing" program={program}>
      {program.roots.map((root) => rows(root, 0))}
    </Pane>
  );
}
