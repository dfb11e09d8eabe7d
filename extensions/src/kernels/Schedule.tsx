/** A kernel's schedule as a picture, with the controls that change it. */

import { Row } from "../bench/Controls";
import { Live, State } from "../live";
import { classes } from "../parts/common";
import { counted, Kernel, KernelPart, Trace } from "../trace";
import { Covered } from "./Code";

const [MOST_CELLS, MOST_PARTS] = [64, 8];

function bytes(count: number): string {
  const power = Math.min(3, Math.floor(Math.log10(Math.max(count, 1)) / 3));
  return `${Number((count / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB"][power]}`;
}

/** A row of cells, with a gap after each `group` of them. */
function Cells(props: { count: number; group?: number; className: string }) {
  const { count, group = Infinity, className } = props;
  return (
    <div className={`phi-cells ${className}`} aria-hidden>
      {Array.from({ length: Math.min(count, MOST_CELLS) }, (_, k) => (
        <i key={k} className={classes(k % group === group - 1 && "phi-last")} />
      ))}
      {count > MOST_CELLS && "…"}
    </div>
  );
}

function Parts({ parts, kernel }: { parts: KernelPart[]; kernel: Kernel }) {
  return (
    <div className="phi-parts">
      {parts.slice(0, MOST_PARTS).map((part, k) => (
        <Part key={k} part={part} kernel={kernel} />
      ))}
      {parts.length > MOST_PARTS && <span>and {parts.length - MOST_PARTS} more</span>}
    </div>
  );
}

function Part({ part, kernel }: { part: KernelPart; kernel: Kernel }) {
  const { width, launch } = kernel;
  const inside = part.inside.length > 0 && <Parts parts={part.inside} kernel={kernel} />;
  if (part.kind === "loop") {
    const { iterations, is_reversed, stored_bytes } = part;
    return (
      <div className="phi-box phi-sweep">
        <b>{is_reversed ? "← " : "→ "}</b>
        {iterations === null ? "A while loop" : counted(iterations, "iteration")}
        {is_reversed && ", from the last to the first"}
        {stored_bytes > 0 && `, which store ${bytes(stored_bytes)}`}
        {inside}
      </div>
    );
  }
  const { size, members, lanes, is_threaded } = part;
  if (launch) {
    const { threads, block } = launch;
    const each = Math.ceil(size / threads);
    return (
      <div className="phi-box phi-chunks">
        A batch of {size.toLocaleString("en")} runs on {counted(threads, "thread")}, in{" "}
        {counted(Math.ceil(threads / block), "block")} of {block.toLocaleString("en")}.
        <Cells count={Math.ceil(threads / block)} className="phi-threaded" />
        <div className="phi-box">
          A thread takes {each > 1 ? `up to ${each} members in turn` : "one member"} through:
          {inside}
        </div>
      </div>
    );
  }
  const count = Math.ceil(size / members);
  return (
    <div className="phi-box phi-chunks">
      An axis of {size.toLocaleString("en")} is cut into {counted(count, "chunk")},{" "}
      {is_threaded ? "which the threads share" : "which one thread runs in turn"}.
      <Cells count={count} className={is_threaded ? "phi-threaded" : "phi-serial"} />
      <div className="phi-box">
        A chunk has {members.toLocaleString("en")} of them
        {lanes > 1 && `, side by side in ${counted(Math.ceil(members / width), "vector")}`}.
        <Cells count={members} group={lanes > 1 ? width : 1} className="phi-lanes" />
        {inside}
      </div>
    </div>
  );
}

function Resources({ launch }: { launch: NonNullable<Kernel["launch"]> }) {
  const { registers, spill_stores = 0, spill_loads = 0 } = launch;
  if (registers === undefined) {
    return " Its registers are not known, since ptxas is not installed.";
  }
  const spills =
    spill_stores + spill_loads > 0
      ? `its code has ${bytes(spill_stores)} of spill stores and ${bytes(spill_loads)} of spill loads`
      : "spills none";
  return ` By ptxas, a thread has ${counted(registers, "register")}, and ${spills}.`;
}

export function Schedule(props: { trace: Trace; kernel: Kernel; live?: Live; state?: State }) {
  const { trace, kernel, live, state } = props;
  const { parts, width, processor, scratch_bytes, decisions, launch } = kernel;
  const rows = (state?.controls.groups ?? [])
    .flatMap((group) => group.rows)
    .filter(({ key }) => decisions.includes(key));
  return (
    <div className="phi-pane phi-prose phi-schedule">
      <p>
        It is compiled for {processor}
        {!launch && `, whose vectors hold ${width} of its numbers`}, and it uses{" "}
        {bytes(scratch_bytes)} of scratch memory.
        {launch?.threads === 1 && " It has no batch, so one thread runs it."}
        {launch && <Resources launch={launch} />}
        {parts.length === 0 && " It has no loop of the program’s, and cuts nothing into chunks."}
      </p>
      <Parts parts={parts} kernel={kernel} />
      {live && rows.length > 0 && (
        <div className="phi-schedule-controls">
          {rows.map((row) => (
            <Row key={row.key} row={row} live={live} isOff={false} />
          ))}
        </div>
      )}
      <h4>The lines that it covers</h4>
      <div className="phi-covered">
        <Covered trace={trace} kernel={kernel} />
      </div>
    </div>
  );
}
