/** The segments on the source and the graph, and the tree of the regions that they are in. */

import { ReactNode, useMemo, useState } from "react";
import { classes, Message } from "../parts/common";
import { Graph } from "../program/Graph";
import { Branch } from "../program/outline";
import { Chip, Pane, Panes, Source } from "../program/Panes";
import { colourOf, Program, useProgram } from "../program/state";
import { Changes, counted } from "../trace";
import { ViewProps } from "./props";

export function SegmentsView(props: ViewProps) {
  const { segments, segmented } = props.trace;
  const key = useMemo(() => JSON.stringify(segmented), [segmented]);
  return segments.length ? (
    <Segments key={key} {...props} />
  ) : (
    <Message>
      There are no segments at a limit of {props.trace.config.segment_limit}. What is left is
      linear, or is differentiated by JAX.
    </Message>
  );
}

function Segments(props: ViewProps) {
  const { trace } = props;
  const program = useProgram(useState(trace.segmented)[0]);
  const seen = new Set<number>();
  const region = ({ key, line, label, children }: Branch): ReactNode[] => {
    if (line?.segment !== undefined && !seen.has(line.segment)) {
      seen.add(line.segment);
      return [<Card key={key} {...props} number={line.segment} program={program} />];
    }
    const inner = children.flatMap(region);
    return !line || !inner.length
      ? inner
      : [
          <details key={key} open>
            <summary>{label.replace(/(\(.*)?:$/, "")}</summary>
            {inner}
          </details>,
        ];
  };
  return (
    <>
      <div className="phi-bar phi-quiet">
        {counted(trace.segments.length, "segment")} at a limit of {trace.config.segment_limit}. What
        has no colour is linear, inactive or opaque, and is left to JAX.
      </div>
      <Panes>
        <Source trace={trace} program={program} />
        <Pane name="tree" program={program}>
          {program.roots.flatMap(region)}
        </Pane>
        <Graph program={program} name={trace.name} />
      </Panes>
    </>
  );
}

function Card({
  trace,
  live,
  state,
  number,
  program,
}: ViewProps & { number: number; program: Program }) {
  const segment = trace.segments[number];
  const listed = (names: string[]) =>
    names.slice(0, 6).join(", ") + (names.length > 6 ? ` and ${names.length - 6} more` : "");
  const action = (name: string, changes: Changes | null, otherwise: string) =>
    live && (
      <button
        disabled={!changes || state?.is_stale}
        title={changes ? undefined : otherwise}
        onClick={(event) => (event.stopPropagation(), changes && live.decide(changes))}
      >
        {name}
      </button>
    );
  const unlisted = segment.reused - segment.reuse.length;
  return (
    <div
      className={classes(
        "phi-card",
        colourOf(number),
        program.marks.segments.has(number) && "phi-marked",
      )}
      {...program.pointing({ segment: number })}
    >
      <div className="phi-heading">
        <Chip segment={number} />
        <b>Segment {number + 1}</b>
        {action("Split", segment.split, "It is one operation")}
        {action("Merge next", segment.merge, "No segment comes straight after it")}
      </div>
      <div>
        {listed(segment.inputs)} → {listed(segment.outputs)}
      </div>
      <div className="phi-sizes">
        {(["primal", "derivative"] as const).map((part) => (
          <div key={part}>
            The {part === "primal" ? "value" : part} has a tree of{" "}
            {counted(segment.swell[`${part}_after`].tree, "node")}, and a DAG of{" "}
            {segment.swell[`${part}_after`].dag}.
          </div>
        ))}
      </div>
      <div className="phi-reuse">
        Reused: {segment.reuse.map(([name, uses]) => `${name} ×${uses}`).join(", ") || "nothing"}
        {unlisted > 0 && ` and ${unlisted} more`}
      </div>
      <div className="phi-boundary">It ends because {segment.boundary}.</div>
      {segment.declined && <div>It is left to JAX: {segment.declined}.</div>}
    </div>
  );
}
