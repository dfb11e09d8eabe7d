/** The workbench's own kernels: their schedules and their code, and how near the limit they run. */

import { useState } from "react";
import { Code } from "../kernels/Code";
import { Roofline } from "../kernels/Roofline";
import { Schedule } from "../kernels/Schedule";
import { Message } from "../parts/common";
import { ownLoops, placeOf, Trace } from "../trace";
import { ViewProps, whyMissing } from "./props";

const CODES = { "Loop nest": "nest", "LLVM IR": "llvm", Assembly: "assembly" } as const;
const PARTS = ["Schedule", ...Object.keys(CODES), "Roofline"];

function titleOf(trace: Trace, sources: number[]): string {
  const [first, last] = [sources[0], sources.at(-1) ?? 0];
  return sources.length > 1
    ? `${placeOf(trace, first)} to ${placeOf(trace, last)}`
    : placeOf(trace, first ?? null) || "generated code";
}

export function KernelsView({ trace, live, state }: ViewProps) {
  const [number, setNumber] = useState(0);
  const [part, setPart] = useState("Schedule");
  const { kernels } = trace;
  const kernel = kernels?.[number] ?? kernels?.[0];
  const body = () => {
    if (part === "Roofline") {
      return <Roofline state={state} />;
    }
    if (!kernels) {
      return <Message>{whyMissing("the kernels", state)}</Message>;
    }
    if (!kernel) {
      const reasons = ownLoops(trace).flatMap(({ advice }) => advice.filter((x) => /^XLA/.test(x)));
      return (
        <Message>XLA runs all of it, so it has no kernel of ours. {reasons.join(" ")}</Message>
      );
    }
    return part === "Schedule" ? (
      <Schedule {...{ trace, kernel, live, state }} />
    ) : (
      <Code key={part} {...{ trace, kernel }} code={kernel[CODES[part as keyof typeof CODES]]} />
    );
  };
  return (
    <>
      <div className="phi-bar">
        {PARTS.map((name) => (
          <button key={name} aria-pressed={name === part} onClick={() => setPart(name)}>
            {name}
          </button>
        ))}
        {kernels && kernels.length > 1 && part !== "Roofline" && (
          <select aria-label="Kernel" value={number} onChange={(x) => setNumber(+x.target.value)}>
            {kernels.map(({ sources }, k) => (
              <option key={k} value={k}>
                kernel {k + 1}: {titleOf(trace, sources)}
              </option>
            ))}
          </select>
        )}
      </div>
      {body()}
    </>
  );
}
