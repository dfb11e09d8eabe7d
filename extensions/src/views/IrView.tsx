/** Source, SSA text and graph, side by side. */

import { ReactNode, useEffect, useMemo, useRef, useState } from "react";
import { Message } from "../parts/common";
import { Search } from "../parts/Search";
import { Graph } from "../program/Graph";
import { Listing, Panes, Source } from "../program/Panes";
import { useProgram } from "../program/state";
import { Line, Trace } from "../trace";
import { Target, textOf, ViewProps } from "./props";

export function IrView({ trace, target }: ViewProps) {
  const [own, choose] = useState<{ after?: Target; stage: number }>({ stage: 0 });
  const has = ({ lines }: Trace["stages"][number]) => lines && loopRow(lines, target) >= 0;
  const wanted = own.after === target ? own.stage : trace.stages.findIndex(has);
  const stage = trace.stages[wanted]?.lines ? wanted : 0;
  const lines = trace.stages[stage]?.lines;
  const key = useMemo(() => lines && textOf(lines), [lines]);
  if (!lines) {
    return <Message>It is handed to JAX as it is, so there is no IR.</Message>;
  }
  return (
    <Ir key={key} trace={trace} lines={lines} target={target}>
      <select
        aria-label="Stage"
        value={stage}
        onChange={(event) => choose({ after: target, stage: +event.target.value })}
      >
        {trace.stages.map(
          ({ pass, lines }, k) =>
            lines && (
              <option key={k} value={k}>
                {k ? `after ${pass}` : "as captured"}
              </option>
            ),
        )}
      </select>
    </Ir>
  );
}

const loopRow = (lines: Line[], target?: Target) =>
  lines.findIndex(
    ({ kind, text }) => kind === "loop" && text.includes(`${target?.loop.sites[0]},`),
  );

function Ir(props: { trace: Trace; lines: Line[]; target?: Target; children: ReactNode }) {
  const { trace, target } = props;
  // The same lines come again with the slow parts of a trace, and need not be laid out again.
  const program = useProgram(useState(props.lines)[0]);
  const shown = useRef<Target | undefined>(undefined);
  useEffect(() => {
    const row = shown.current === target ? -1 : loopRow(program.lines, target);
    shown.current = target;
    if (row >= 0) {
      program.reveal(row);
    }
  });
  return (
    <>
      <div className="phi-bar">
        {props.children}
        <Search texts={program.lines.map(({ text }) => text)} onFound={program.reveal} />
        <span className="phi-legend phi-quiet">
          <span className="phi-active">* has a derivative</span> ·{" "}
          <span className="phi-costly">%</span> estimated share of the work
        </span>
      </div>
      <Panes>
        <Source trace={trace} program={program} />
        <Listing program={program} />
        <Graph program={program} name={trace.name} />
      </Panes>
    </>
  );
}
