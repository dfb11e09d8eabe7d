/** One side of a rewrite, typeset, with what the rewrite changed marked. */

import katex from "katex";
import { useLayoutEffect, useRef } from "react";
import { Side } from "../trace";
import { classes } from "./common";

/** A formula breaks at its outermost operators. A long term shrinks to this, and then scrolls. */
const SMALLEST = 0.7;

function typeset(element: HTMLElement, { latex, marked, text }: Side): void {
  try {
    katex.render(`\\displaystyle ${marked ?? latex}`, element, {
      macros: { "\\kept": "\\htmlClass{phi-kept}{#1}" },
      // A trace may come from anyone, so it gets no links, pictures or styles of its own.
      trust: (asked) => asked.command === "\\htmlClass" && asked.class === "phi-kept",
      strict: false,
      maxSize: 10,
    });
  } catch {
    element.textContent = text;
  }
}

function fit(element: HTMLElement): void {
  element.style.fontSize = "";
  const share = element.clientWidth / element.scrollWidth;
  element.style.fontSize = share < 1 ? `${Math.max(SMALLEST, 0.98 * share)}em` : "";
}

export function Formula({ side }: { side: Side }) {
  const frame = useRef<HTMLDivElement>(null);
  useLayoutEffect(() => {
    const element = frame.current;
    if (!element) {
      return;
    }
    typeset(element, side);
    fit(element);
    void document.fonts.ready.then(() => fit(element));
    const observer = new ResizeObserver(() => fit(element));
    observer.observe(element.closest(".phi-pane") ?? element);
    return () => observer.disconnect();
  }, [side]);
  return side.latex === null ? (
    <div key="words" className="phi-formula">
      {side.text}
    </div>
  ) : (
    <div
      key="typeset"
      ref={frame}
      className={classes("phi-formula", !!side.marked && "phi-changed")}
    />
  );
}
