/** Source, SSA text and graph, side by side. */

import { ReactNode, useMemo, useState } from "react";
import { Message } from "../parts/common";
import { Graph } from "../program/Graph";
import { Listing, Source } from "../program/Panes";
import { Program, useProgram } from "../program/state";
import { Line, Trace } from "../trace";
import { textOf, ViewProps } from "./props";

export function IrView({ trace }: ViewProps) {
  const [wanted, choose] = useState(0);
  const stage = trace.stages[wanted]?.lines ? wanted : 0;
  const lines = trace.stages[stage]?.lines;
  const key = useMemo(() => lines && textOf(lines), [lines]);
  if (!lines) {
    return <Message>It is handed to JAX as it is, so there is no IR.</Message>;
  }
  return (
    <Ir key={key} trace={trace} lines={lines}>
      <select aria-label="Stage" value={stage} onChange={(event) => choose(+event.target.value)}>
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

function Ir({ trace, lines, children }: { trace: Trace; lines: Line[]; children: ReactNode }) {
  // The same lines come again with the slow parts of a trace, and need not be laid out again.
  const program = useProgram(useState(lines)[0]);
  return (
    <>
      <div className="phi-bar">
        {children}
        <Search program={program} />
        <span className="phi-legend">
          <span className="phi-active">active*</span> <span className="phi-phi">φ node</span>
        </span>
      </div>
      <div className="phi-panes">
        <Source trace={trace} program={program} />
        <Listing program={program} />
        <Graph program={program} name={trace.name} />
      </div>
    </>
  );
}

function Search({ program }: { program: Program }) {
  const [{ hits, at }, setFound] = useState<{ hits?: number[]; at: number }>({ at: 0 });
  const show = (hits: number[] | undefined, at: number) => {
    setFound({ hits, at });
    if (hits?.length) {
      program.reveal(hits[at]);
    }
  };
  const find = (query: string) =>
    program.lines.flatMap(({ text }, row) => (text.toLowerCase().includes(query) ? [row] : []));
  return (
    <>
      <input
        type="search"
        placeholder="Search"
        title="Enter goes to the next match, and Shift+Enter to the last"
        onChange={({ target }) =>
          show(target.value ? find(target.value.toLowerCase()) : undefined, 0)
        }
        onKeyDown={({ key, shiftKey }) =>
          key === "Enter" &&
          hits?.length &&
          show(hits, (at + (shiftKey ? hits.length - 1 : 1)) % hits.length)
        }
      />
      {hits && (
        <span className="phi-hits">{hits.length ? `${at + 1} of ${hits.length}` : "no match"}</span>
      )}
    </>
  );
}
