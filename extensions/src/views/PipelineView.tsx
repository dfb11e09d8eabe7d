/** Each pass and what it changed, down to XLA's own code. */

import { useEffect, useMemo, useRef, useState } from "react";
import { classes, Message, usePages } from "../parts/common";
import { Diff } from "../parts/Diff";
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

export function PipelineView({ trace, status }: ViewProps) {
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
      <div className="phi-master">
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
              {step.isMissing ? whyMissing("XLA's code", status) : "It changed nothing."}
            </Message>
          ) : step.before === undefined ? (
            <Code text={step.after} fusions={step.name === HLO ? trace.xla?.fusions : undefined} />
          ) : (
            <div className="phi-pane">
              <Diff before={step.before} after={step.after} />
            </div>
          )}
        </div>
      </div>
    </>
  );
}

function Code({ text, fusions }: { text: string; fusions?: NonNullable<Trace["xla"]>["fusions"] }) {
  const lines = useMemo(() => text.split("\n"), [text]);
  const [called, choose] = useState("");
  const start = called ? lines.findIndex((line) => line.startsWith(`%${called} `)) : -1;
  const end = start < 0 ? -1 : lines.indexOf("}", start);
  const [shown, more] = usePages(lines, 1000, "lines", end);
  const pane = useRef<HTMLDivElement>(null);
  useEffect(() => {
    const mark = pane.current?.querySelector<HTMLElement>(".phi-marked");
    pane.current?.scrollTo(0, (mark?.offsetTop ?? 0) - 20);
  }, [start]);
  return (
    <>
      {fusions && (
        <select aria-label="Fusion" value={called} onChange={(event) => choose(event.target.value)}>
          <option value="">{counted(fusions.length, "fusion")}: go to one</option>
          {fusions.map(({ name, type, kind, calls }) => (
            <option key={name} value={calls}>
              {name}: {type}, {kind.toLowerCase()}
            </option>
          ))}
        </select>
      )}
      <div ref={pane} className="phi-pane">
        <div className="phi-wide">
          {shown.map((line, k) => (
            <div
              key={k}
              className={classes(
                "phi-line",
                start <= k && k <= end && "phi-marked",
                fusions && line.includes(" fusion(") && "phi-phi",
              )}
            >
              {line || " "}
            </div>
          ))}
          {more}
        </div>
      </div>
    </>
  );
}
