/** The views of a trace. Cell output, files, widgets and panels all show this. */

import { useState } from "react";
import { Live, Status } from "../live";
import { classes, Guard, Message, Problem } from "../parts/common";
import { summary, Trace } from "../trace";
import { CalculusView } from "./CalculusView";
import { ExperimentsView } from "./ExperimentsView";
import { IrView } from "./IrView";
import { PipelineView } from "./PipelineView";
import { SegmentsView } from "./SegmentsView";
import { SwellView } from "./SwellView";

export const VIEWS = {
  IR: IrView,
  Pipeline: PipelineView,
  "Phi-calculus": CalculusView,
  Segments: SegmentsView,
  Swell: SwellView,
  Experiments: ExperimentsView,
};

export type ViewName = keyof typeof VIEWS;
export const VIEW_NAMES = Object.keys(VIEWS) as ViewName[];

interface Props {
  /** Null until the first has come. */
  trace: Trace | Error | null;
  live?: Live;
  status?: Status;
  /** The one view to show, with no tabs. */
  only?: ViewName;
}

export function Viewer({ trace, live, status, only }: Props) {
  const [chosen, choose] = useState<ViewName>("IR");
  const name = only ?? chosen;
  const View = VIEWS[name];
  const isWaiting = status?.isStale && !status.hasEnded;
  const body = () => {
    if (trace === null) {
      return <Message>{isWaiting ? "Analysing…" : "There is no trace to show."}</Message>;
    }
    if (trace instanceof Error) {
      return <Problem>{trace.message}</Problem>;
    }
    return (
      <>
        <div className={classes("phi-summary", !!trace.failure && "phi-problem")}>
          {summary(trace)}
          {isWaiting && <span className="phi-quiet"> Updating…</span>}
        </div>
        {trace.notes.length > 0 && (
          <div className="phi-notes">
            {trace.notes.map((note, k) => (
              <div key={k}>Note: {note}.</div>
            ))}
          </div>
        )}
        <div
          className={classes("phi-view", isWaiting && "phi-stale")}
          role="tabpanel"
          aria-label={name}
        >
          <Guard key={name} of={trace}>
            <View trace={trace} live={status?.hasEnded ? undefined : live} status={status} />
          </Guard>
        </div>
      </>
    );
  };
  // JupyterLab would otherwise take the arrow keys and letters as a notebook's shortcuts.
  return (
    <div className="phi-viewer" data-lm-suppress-shortcuts="true">
      {!only && !(trace instanceof Error) && (
        <div className="phi-tabs" role="tablist">
          {VIEW_NAMES.filter((each) => live || each !== "Experiments").map((each) => (
            <button
              key={each}
              role="tab"
              aria-selected={each === name}
              onClick={() => choose(each)}
            >
              {each}
            </button>
          ))}
        </div>
      )}
      {status?.hasEnded && (
        <Problem>
          The kernel was restarted or shut down, so this is the last state it sent. Run the
          workbench’s cell again.
        </Problem>
      )}
      {body()}
    </div>
  );
}
