/** Expression swell: by segment, by rewrite, and against the segment limit. */

import type { Data, Layout } from "plotly.js-dist-min";
import { useState } from "react";
import { Message } from "../parts/common";
import { asText, Figure } from "../parts/Figure";
import { Equation, Trace } from "../trace";
import { By, stepsOf } from "./DerivationView";
import { ViewProps, whyMissing } from "./props";

const [BLUE, SKY, VERMILION, ORANGE] = ["#0072B2", "#56B4E9", "#D55E00", "#E69F00"];
const SERIES = [
  { part: "primal", measure: "tree", name: "value, tree", color: BLUE },
  { part: "primal", measure: "dag", name: "value, DAG", color: SKY },
  { part: "derivative", measure: "tree", name: "derivative, tree", color: VERMILION },
  { part: "derivative", measure: "dag", name: "derivative, DAG", color: ORANGE },
] as const;

type Series = Data & { y: (number | null)[] };

function figure(data: Series[], xaxis: Layout["xaxis"], more: Partial<Layout> = {}): string {
  const grid = { gridcolor: "rgba(128, 128, 128, 0.25)", zeroline: false, automargin: true };
  const isLarge = data.some(({ y }) => y.some((size) => (size ?? 0) > 500));
  const scale: Layout["yaxis"] = isLarge
    ? { type: "log", dtick: 1, range: [0, null] }
    : { rangemode: "tozero" };
  const layout: Partial<Layout> = {
    height: 260,
    margin: { l: 55, r: 10, t: 25, b: 35 },
    paper_bgcolor: "rgba(0, 0, 0, 0)",
    plot_bgcolor: "rgba(0, 0, 0, 0)",
    legend: { orientation: "h", y: 1, yanchor: "bottom" },
    font: { size: 11 },
    xaxis: { ...grid, ...xaxis },
    yaxis: { ...grid, ...scale, title: { text: isLarge ? "nodes (log scale)" : "nodes" } },
    ...more,
  };
  return JSON.stringify({ data, layout });
}

function bySegment({ segments }: Trace, when: "before" | "after"): string {
  const bars = SERIES.map(({ part, measure, name, color }): Series => ({
    type: "bar",
    name,
    x: segments.map((_, k) => k + 1),
    y: segments.map(({ swell }) => swell[`${part}_${when}`][measure]),
    marker: { color },
  }));
  return figure(bars, { type: "category", title: { text: "segment" } });
}

function byRewrite(rewrites: (Trace["rewrites"][number] & { number: number })[]): string {
  const bars = SERIES.map(({ part, measure, color }): Series => {
    const side = part === "primal" ? "before" : "after";
    return {
      type: "bar",
      name: `${side}, ${measure === "dag" ? "DAG" : measure}`,
      x: rewrites.map(({ number }) => number),
      y: rewrites.map((rewrite) => rewrite[side].size?.[measure] ?? null),
      hovertext: rewrites.map(({ rule }) => asText(rule)),
      marker: { color },
    };
  });
  return figure(bars, { type: "category", title: { text: "rewrite, as Phi-calculus numbers it" } });
}

function byStep(steps: Equation[]): string {
  const kinds = [
    ["shown", "as it is shown", BLUE],
    ["tree", "with earlier steps put in, tree", VERMILION],
    ["dag", "the same, DAG", ORANGE],
  ] as const;
  const bars = kinds.map(([measure, name, color]): Series => ({
    type: "bar",
    name,
    x: steps.map((_, k) => k + 1),
    y: steps.map(({ size }) => size[measure]),
    hovertext: steps.map(({ text }) => asText(text.split(" = ")[0])),
    marker: { color },
  }));
  return figure(bars, { type: "category", title: { text: "step, as the Derivation numbers it" } });
}

function byLimit(limits: NonNullable<Trace["limits"]>, current: number): string {
  const x = limits.map(({ limit }) => limit);
  const curves = SERIES.map(({ part, measure, name, color }): Series => ({
    type: "scatter",
    name,
    x,
    y: limits.map((point) => point[`${part}_${measure}`]),
    hovertext: limits.map(({ segments }) => `${segments} segments`),
    line: { color, dash: measure === "dag" ? "dot" : "solid" },
  }));
  const line = { color: "grey", dash: "dash", width: 1 } as const;
  return figure(
    curves,
    {
      type: "log",
      tickvals: x,
      title: { text: "segment limit (log scale; dashed: the current one)" },
    },
    { shapes: [{ type: "line", x0: current, x1: current, yref: "paper", y0: 0, y1: 1, line }] },
  );
}

export function SwellView({ trace, state }: ViewProps) {
  const [when, setWhen] = useState<"before" | "after">("after");
  const [by, choose] = useState(0);
  const { derivation } = trace;
  const formulas = trace.rewrites
    .map((rewrite, k) => ({ ...rewrite, number: k + 1 }))
    .filter(({ before, after }) => before.latex && after.latex);
  const measured = formulas.filter(({ before }) => before.size);
  return (
    <div className="phi-pane phi-prose phi-swell">
      <p className="phi-quiet">
        A tree counts an expression written out in full. A DAG counts what is shared once, and is
        what is computed.
      </p>
      {derivation && derivation.steps.length > 0 && (
        <>
          <h4>
            Each step of the derivation <By {...{ derivation, by, choose }} />
          </h4>
          <Figure json={byStep(stepsOf(derivation, by))} />
        </>
      )}
      <h4>
        Each segment,{" "}
        <select
          aria-label="When"
          value={when}
          onChange={(event) => setWhen(event.target.value as typeof when)}
        >
          <option value="after">after simplifying</option>
          <option value="before">before simplifying</option>
        </select>
      </h4>
      {trace.segments.length ? (
        <Figure json={bySegment(trace, when)} />
      ) : (
        <Message>There are no segments.</Message>
      )}
      <h4>All segments, against the limit</h4>
      {trace.limits ? (
        <Figure json={byLimit(trace.limits, trace.config.segment_limit)} />
      ) : (
        <Message>{whyMissing("the swell at other limits", state)}</Message>
      )}
      <h4>Each rewrite</h4>
      {measured.length ? (
        <Figure json={byRewrite(measured)} />
      ) : (
        <Message>No formula was rewritten.</Message>
      )}
      {measured.length < formulas.length && (
        <Message>
          The first {measured.length} of {formulas.length} were measured.
        </Message>
      )}
    </div>
  );
}
