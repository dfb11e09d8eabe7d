/** A plotly figure. plotly is large, so it is loaded when the first is drawn. */

import type { Data, Layout } from "plotly.js-dist-min";
import { useEffect, useRef } from "react";
import { libraries } from "../libraries";
import { Problem, useAsync } from "./common";

export interface Plot {
  data: Data[];
  layout: Partial<Layout>;
}

const CONFIG = { displaylogo: false, showSendToCloud: false };
const SHORTEST = 220;
const loadPlotly = () => libraries.plotly();

/** plotly reads a label as HTML, and as LaTeX between dollar signs. */
export const asText = (label: string) => label.replace(/[&<>$]/g, (c) => `&#${c.charCodeAt(0)};`);

/** `json` is a figure as plotly writes it. If it `fills` its pane, it is as tall as that. */
export function Figure({ json, fills }: { json: string; fills?: boolean }) {
  const { value: plotly, error } = useAsync(loadPlotly);
  const frame = useRef<HTMLDivElement>(null);
  useEffect(() => {
    const element = frame.current;
    if (!plotly || !element) {
      return;
    }
    let drawn = "";
    const pane = element.parentElement as HTMLElement;
    const observer = new ResizeObserver(() => {
      const { data, layout }: Plot = JSON.parse(json);
      // A row of a long list of categories needs its own height.
      const least = layout.yaxis?.type === "category" ? (layout.height ?? 0) : SHORTEST;
      const height = fills ? Math.max(least, pane.clientHeight - 2) : layout.height;
      const width = element.clientWidth;
      if (width && `${width} ${height}` !== drawn) {
        drawn = `${width} ${height}`;
        void plotly.react(element, data, { ...layout, width, height }, CONFIG);
      }
    });
    observer.observe(pane);
    return () => observer.disconnect();
  }, [plotly, json, fills]);
  useEffect(() => {
    const element = frame.current;
    // A page may have only a few WebGL contexts.
    return () => void (element && plotly?.purge(element));
  }, [plotly]);
  return error ? <Problem>{error.message}</Problem> : <div ref={frame} className="phi-figure" />;
}
