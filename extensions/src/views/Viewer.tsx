/** The views of a trace. Cell output, files, widgets and panels all show this. */

import { ReactNode, useState } from "react";
import { Live, State } from "../live";
import { classes, Guard, Message, Problem } from "../parts/common";
import { OWN_KEYS } from "../parts/shortcuts";
import { summary, Trace } from "../trace";
import { CalculusView } from "./CalculusView";
import { DerivationView } from "./DerivationView";
import { ExperimentsView } from "./ExperimentsView";
import { IrView } from "./IrView";
import { KernelsView } from "./KernelsView";
import { OverviewView } from "./OverviewView";
import { PipelineView } from "./PipelineView";
import { Target } from "./props";
import { SegmentsView } from "./SegmentsView";
import { SwellView } from "./SwellView";

export const VIEWS = {
  Overview: OverviewView,
  Derivation: DerivationView,
  Kernels: KernelsView,
  "Phi-calculus": CalculusView,
  IR: IrView,
  Pipeline: PipelineView,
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
  state?: State;
  /** The one view to show, with no tabs. It may lead to others. */
  only?: ViewName;
  children?: ReactNode;
}

export function Viewer({ trace, live, state, only, children }: Props) {
  const [chosen, setChosen] = useState<ViewName>(only ?? "Overview");
  // A view that has been seen stays on the page, and so keeps its place.
  const [seen, setSeen] = useState<Partial<Record<ViewName, Target | null>>>({ [chosen]: null });
  const choose = (name: ViewName, target?: Target) => {
    setSeen({ ...seen, [name]: target ?? seen[name] ?? null });
    setChosen(name);
  };
  const tabs = VIEW_NAMES.filter((name) => (only ? name in seen : live || name !== "Experiments"));
  const isWaiting = state?.is_stale && !state.hasEnded;
  const body = () => {
    if (trace === null) {
      return <Message>{isWaiting ? "Analysing…" : "There is no trace to show."}</Message>;
    }
    if (trace instanceof Error) {
      return <Problem>{trace.message}</Problem>;
    }
    const shared = { trace, state, live: state?.hasEnded ? undefined : live, go: choose };
    return (
      <>
        <div className={classes("phi-views", isWaiting && "phi-stale")}>
          {VIEW_NAMES.filter((name) => name in seen).map((name) => {
            const [View, isShown] = [VIEWS[name], name === chosen];
            return (
              <div
                key={name}
                className={classes("phi-view", !isShown && "phi-hidden")}
                role="tabpanel"
                aria-label={name}
              >
                <Guard of={trace}>
                  <View {...shared} isShown={isShown} target={seen[name] ?? undefined} />
                </Guard>
              </div>
            );
          })}
        </div>
        <div className={classes("phi-summary", !!trace.failure && "phi-problem")}>
          {summary(trace)}
          {isWaiting && <b> This is of the last config. Updating…</b>}
        </div>
      </>
    );
  };
  return (
    <div className="phi-viewer" {...OWN_KEYS}>
      {tabs.length > 1 && !(trace instanceof Error) && (
        <div className="phi-tabs" role="tablist">
          {tabs.map((name) => (
            <button
              key={name}
              role="tab"
              aria-selected={name === chosen}
              onClick={() => choose(name)}
            >
              {name}
            </button>
          ))}
        </div>
      )}
      {state?.hasEnded ? (
        <Problem>
          The kernel was restarted or shut down, so this is the last state it sent. Run the
          workbench’s cell again.
        </Problem>
      ) : (
        state?.outdated && <Problem>This is stale: {state.outdated} Run its cell again.</Problem>
      )}
      {children}
      {body()}
    </div>
  );
}
