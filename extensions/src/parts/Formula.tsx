/** One side of a rewrite, typeset, with what the rewrite changed marked and its names explained. */

import katex from "katex";
import { useLayoutEffect, useRef } from "react";
import { Side } from "../trace";
import { classes } from "./common";

/** A line breaks at its outermost operators. A long term scrolls, and stays readable. */
export function Inline({ latex, text = latex }: { latex: string; text?: string }) {
  const frame = useRef<HTMLSpanElement>(null);
  useLayoutEffect(() => {
    const element = frame.current as HTMLElement;
    try {
      katex.render(`\\displaystyle ${latex}`, element, {
        macros: { "\\kept": "\\htmlClass{phi-kept}{#1}" },
        // A trace may come from anyone, so it gets no links, pictures or styles of its own.
        trust: (asked) => asked.command === "\\htmlClass" && asked.class === "phi-kept",
        strict: false,
        maxSize: 10,
      });
    } catch {
      element.textContent = text;
    }
  }, [latex, text]);
  return <span ref={frame} />;
}

export function Formula({ side: { latex, marked, rows, text, where } }: { side: Side }) {
  return latex === null ? (
    <div className="phi-formula">{text}</div>
  ) : (
    <>
      {(rows ?? [marked ?? latex]).map((row, k) => (
        <div key={k} className={classes("phi-formula", !!marked && "phi-changed")}>
          <Inline latex={row} text={text} />
        </div>
      ))}
      {where.length > 0 && (
        <div className="phi-where">
          {where.map((each, k) => (
            <div key={k} className="phi-formula">
              {k === 0 && "where "}
              <Inline latex={each.latex} text={each.text} /> {each.words}
            </div>
          ))}
        </div>
      )}
    </>
  );
}
