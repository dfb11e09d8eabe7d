/** A kernel's code beside the source lines that it covers. A click in either marks both. */

import { useEffect, useMemo, useRef, useState } from "react";
import { Coloured } from "../parts/Coloured";
import { classes, Message } from "../parts/common";
import { Split } from "../parts/Split";
import { counted, Kernel, Trace } from "../trace";

interface CoveredProps {
  trace: Trace;
  kernel: Kernel;
  marked?: number | null;
  onClick?(source: number): void;
}

export function Covered({ trace, kernel, marked, onClick }: CoveredProps) {
  return kernel.sources.map((source, k) => {
    const [{ file, line, text }, before] = [trace.sources[source], kernel.sources[k - 1]];
    return (
      <div key={source}>
        {trace.sources[before]?.file !== file && <div className="phi-file">{file}</div>}
        <div
          className={classes("phi-line", source === marked && "phi-marked")}
          onClick={() => onClick?.(source)}
        >
          <span className="phi-number">{line}</span>
          <Coloured text={text.trim()} />
        </div>
      </div>
    );
  });
}

export function Code(props: { trace: Trace; kernel: Kernel; code: Kernel["nest"] }) {
  const { trace, kernel, code } = props;
  const [marked, mark] = useState<number | null>(null);
  const lines = useMemo(() => code.text.split("\n"), [code]);
  const pane = useRef<HTMLDivElement>(null);
  useEffect(() => {
    const first = pane.current?.querySelector<HTMLElement>(".phi-marked");
    if (pane.current && first && !pane.current.matches(":hover")) {
      pane.current.scrollTop = first.offsetTop - 40;
    }
  }, [marked]);
  const count = code.sources.filter((source) => source === marked).length;
  return (
    <Split isStacked sizes={[28, 72]}>
      <div className="phi-pane phi-covered">
        <Covered {...{ trace, kernel, marked }} onClick={mark} />
        <small className="phi-key">
          {marked === null
            ? "Click a line here or below, to mark what comes from it."
            : `${counted(count, "line")} below ${count === 1 ? "comes" : "come"} from it, for the value and the derivative.`}
        </small>
      </div>
      <div ref={pane} className="phi-pane phi-machine">
        <div className="phi-wide">
          {lines.map((text, k) => {
            const source = code.sources[k] ?? null;
            return (
              <div
                key={k}
                className={classes(
                  "phi-line",
                  source !== null && source === marked && "phi-marked",
                )}
                onClick={() => mark(source)}
              >
                <span className="phi-number">{trace.sources[source ?? -1]?.line}</span>
                {text}
              </div>
            );
          })}
        </div>
        {code.length > lines.length && (
          <Message>
            These are the first {lines.length.toLocaleString("en")} of{" "}
            {counted(code.length, "line")}.
          </Message>
        )}
      </div>
    </Split>
  );
}
