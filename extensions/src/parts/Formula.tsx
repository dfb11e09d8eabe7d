/** One side of a rewrite, typeset, with what the rewrite changed marked. */

import katex from "katex";
import { useLayoutEffect, useRef } from "react";
import { Side } from "../trace";

const CLASSES = ["phi-changed", "phi-kept"];
/** A long formula is shrunk to fit, down to this size, and then scrolls. */
const SMALLEST = 0.7;

export function Formula({ side }: { side: Side }) {
  const element = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    const latex = side.marked ? `\\htmlClass{phi-changed}{${side.marked}}` : side.latex;
    if (!element.current) {
      return;
    }
    try {
      katex.render(`\\displaystyle ${latex}`, element.current, {
        macros: { "\\kept": "\\htmlClass{phi-kept}{#1}" },
        // A trace may come from anyone, so it gets no links, pictures or styles of its own.
        trust: (asked) => asked.command === "\\htmlClass" && CLASSES.includes(asked.class),
        strict: false,
        maxSize: 10,
      });
    } catch {
      element.current.textContent = side.text;
    }
    element.current.style.fontSize = "";
    const share = element.current.clientWidth / element.current.scrollWidth;
    element.current.style.fontSize = share < 1 ? `${Math.max(SMALLEST, 0.98 * share)}em` : "";
  }, [side]);
  return side.latex === null ? (
    <div key="words" className="phi-formula">
      {side.text}
    </div>
  ) : (
    <div key="typeset" ref={element} className="phi-formula" />
  );
}
