/** A plotly figure. plotly is large, so it is loaded when the first is drawn. */

import type { Data, Layout } from "plotly.js-dist-min";
import { useEffect, useRef } from "react";
import { Problem, useAsync } from "./common";

export interface Plot {
  data: Data[];
  layout: Partial<Layout>;
}

const CONFIG = { displaylogo: false, showSendToCloud: false };
const loadPlotly = () => import("plotly.js-dist-min").then((module) => module.default);

/** `json` is a figure as plotly writes it. */
export function Figure({ json }: { json: string }) {
  const { value: plotly, error } = useAsync(loadPlotly);
  const frame = useRef<HTMLDivElement>(null);
  useEffect(() => {
    const element = frame.current;
    if (!plotly || !element) {
      return;
    }
    let drawn = 0;
    const observer = new ResizeObserver(() => {
      const { data, layout }: Plot = JSON.parse(json);
      if (element.clientWidth && element.clientWidth !== drawn) {
        drawn = element.clientWidth;
        void plotly.react(element, data, { ...layout, width: drawn }, CONFIG);
      }
    });
    observer.observe(element);
    return () => observer.disconnect();
  }, [plotly, json]);
  useEffect(() => {
    const element = frame.current;
    // A page may have only a few WebGL contexts.
    return () => void (element && plotly?.purge(element));
  }, [plotly]);
  return error ? <Problem>{error.message}</Problem> : <div ref={frame} className="phi-figure" />;
}
