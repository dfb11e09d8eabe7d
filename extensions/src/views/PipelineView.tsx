/** Each pass and what it changed, down to XLA's own code. */

import { useMemo, useRef, useState } from "react";
import { classes, Message } from "../parts/common";
import { Coloured } from "../parts/Coloured";
import { Diff } from "../parts/Diff";
import { Search } from "../parts/Search";
import { Split } from "../parts/Split";
import { counted, Trace } from "../trace";
import { textOf, ViewProps, whyMissing } from "./props";

interface Step {
  key: string;
  name: string;
  help: string;
  /** The text after it, if it changed anything, and before it, if that is in the same language. */
  after?: string;
  before?: string;
  isMissing?: boolean;
}

const HLO = "optimised HLO";
const [LINE_HEIGHT, DRAWN] = [18, 200];

function stepsOf({ stages, code, scheduled_code, xla }: Trace): Step[] {
  const [steps, runs] = [[] as Step[], new Map<string, number>()];
  let last: string | undefined;
  const add = (name: string, help: string, own: Partial<Step>) => {
    runs.set(name, (runs.get(name) ?? 0) + 1);
    steps.push({ key: `${name} ${runs.get(name)}`, name, help, ...own });
  };
  const addCode = (text: string | null) =>
    text && add("generated code", "The Python that JAX runs.", { after: text });
  for (const { pass, help, lines } of stages) {
    if (pass === "whole computation") {
      addCode(code);
      last = undefined;
    }
    add(pass, help, { before: last, after: lines ? textOf(lines) : undefined });
    last = steps.at(-1)?.after ?? last;
  }
  addCode(scheduled_code ?? code);
  add("StableHLO", "The value and gradient, as JAX hands them to XLA.", {
    after: xla?.stablehlo,
    isMissing: !xla,
  });
  add(HLO, "What XLA's passes made of it. Each fusion is one kernel.", {
    after: xla?.hlo,
    isMissing: !xla,
  });
  return steps;
}

export function PipelineView({ trace, state }: ViewProps) {
  const all = useMemo(() => stepsOf(trace), [trace]);
  const [hidesIdle, setHidesIdle] = useState(true);
  const [wanted, choose] = useState("");
  const isIdle = (step: Step) => step.after === undefined && !step.isMissing;
  const steps = all.filter((step) => !hidesIdle || !isIdle(step));
  const step = steps.find(({ key }) => key === wanted) ?? steps[1] ?? steps[0];
  const size = (text?: string) => text?.split("\n").length.toLocaleString("en");
  return (
    <>
      <div className="phi-bar">
        <label>
          <input type="checkbox" checked={hidesIdle} onChange={() => setHidesIdle(!hidesIdle)} />
          Hide the {all.filter(isIdle).length} passes that changed nothing
        </label>
      </div>
      <Split sizes={[24, 76]}>
        <div className="phi-pane phi-list">
          {steps.map((each) => (
            <button key={each.key} aria-current={each === step} onClick={() => choose(each.key)}>
              <span className={classes(isIdle(each) && "phi-quiet")}>{each.name}</span>
              <small title="Lines">{size(each.after)}</small>
            </button>
          ))}
        </div>
        <div key={step.key} className="phi-detail">
          <p>
            <b>{step.name}</b> {step.help}
          </p>
          {step.after === undefined ? (
            <Message>
              {step.isMissing ? whyMissing("XLA's code", state) : "It changed nothing."}
            </Message>
          ) : step.before === undefined ? (
            <Code
              text={step.after}
              isLowLevel={step.name !== "generated code"}
              fusions={step.name === HLO ? trace.xla?.fusions : undefined}
            />
          ) : (
            <div className="phi-pane">
              <Diff before={step.before} after={step.after} />
            </div>
          )}
        </div>
      </Split>
    </>
  );
}

interface CodeProps {
  text: string;
  isLowLevel: boolean;
  fusions?: NonNullable<Trace["xla"]>["fusions"];
}

/** Only the lines that are in sight are drawn, so any number of them will do. */
function Code({ text, isLowLevel, fusions }: CodeProps) {
  const lines = useMemo(() => text.split("\n"), [text]);
  const [[start, end], mark] = useState([-1, -1]);
  const pane = useRef<HTMLDivElement>(null);
  const [top, setTop] = useState(0);
  const goTo = (start: number, end: number) => {
    mark([start, end]);
    pane.current?.scrollTo(0, (start - 2) * LINE_HEIGHT);
  };
  const goToFusion = (called: string) => {
    const start = lines.findIndex((line) => line.startsWith(`%${called} `));
    goTo(start, start < 0 ? -1 : lines.indexOf("}", start));
  };
  const first = Math.max(0, top - DRAWN / 4);
  return (
    <>
      <div className="phi-bar">
        <Search texts={lines} onFound={(row) => goTo(row, row)} />
        {fusions && (
          <select aria-label="Fusion" onChange={(event) => goToFusion(event.target.value)}>
            <option value="">{counted(fusions.length, "fusion")}: go to one</option>
            {fusions.map(({ name, type, kind, calls }) => (
              <option key={name} value={calls}>
                {name}: {type}, {kind.toLowerCase()}
              </option>
            ))}
          </select>
        )}
      </div>
      <div
        ref={pane}
        className="phi-pane"
        onScroll={(event) => setTop(Math.floor(event.currentTarget.scrollTop / LINE_HEIGHT))}
      >
        <div
          className="phi-wide phi-code"
          style={{ height: lines.length * LINE_HEIGHT, paddingTop: first * LINE_HEIGHT }}
        >
          {lines.slice(first, first + DRAWN).map((line, k) => (
            <div
              key={first + k}
              className={classes(
                "phi-line",
                start <= first + k && first + k <= end && "phi-marked",
              )}
              style={{ height: LINE_HEIGHT }}
            >
              <Coloured text={line} isLowLevel={isLowLevel} />
            </div>
          ))}
        </div>
      </div>
    </>
  );
}
