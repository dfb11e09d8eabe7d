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

const SMALLEST_SCALE = 0.6;

/** A formula on a line of its own. A term that is too wide is made smaller before it scrolls. */
export function Fitted(props: { latex: string; text?: string; className?: string }) {
  const frame = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    const element = frame.current as HTMLElement;
    let width = 0;
    const observer = new ResizeObserver(() => {
      if (width !== element.clientWidth) {
        width = element.clientWidth;
        element.style.setProperty("--phi-scale", "1");
        const scale = Math.max(SMALLEST_SCALE, (width - 8) / element.scrollWidth);
        element.style.setProperty("--phi-scale", `${element.scrollWidth > width ? scale : 1}`);
      }
    });
    observer.observe(element);
    return () => observer.disconnect();
  }, [props.latex]);
  return (
    <div ref={frame} className={classes("phi-formula", props.className)}>
      <Inline latex={props.latex} text={props.text} />
    </div>
  );
}

export function Formula({ side: { latex, marked, rows, text, where } }: { side: Side }) {
  return latex === null ? (
    <div className="phi-formula">{text}</div>
  ) : (
    <>
      {(rows ?? [marked ?? latex]).map((row, k) => (
        <Fitted key={k} latex={row} text={text} className={marked ? "phi-changed" : undefined} />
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
