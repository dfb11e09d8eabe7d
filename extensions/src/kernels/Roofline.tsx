/** Our gradient and JAX's under the roof that this machine's arithmetic and memory set. */

import type { Data, Layout } from "plotly.js-dist-min";
import { Roof, State } from "../live";
import { Message } from "../parts/common";
import { asText, Figure } from "../parts/Figure";

const COLOURS = ["#D55E00", "#0072B2"];
const percent = (share: number) => `${Number((100 * share).toPrecision(2))}%`;

/** Both axes are in the machine's own units, so its ridge is at (1, 100%) for any mix of work. */
function figure(points: Roof[]): string {
  const xs = points.map(({ arithmetic, traffic }) => arithmetic / traffic);
  const [left, right] = [Math.min(0.1, ...xs) / 3, Math.max(10, ...xs) * 3];
  const roof: Data = {
    type: "scatter",
    mode: "lines",
    name: "the limit of memory, then of arithmetic",
    x: [left, 1, right],
    y: [100 * left, 100, 100],
    line: { color: "grey" },
  };
  const marks = points.flatMap(({ name, time, seconds, arithmetic, traffic, chain }, k): Data[] => {
    const [color, ceiling] = [COLOURS[k], (100 * arithmetic) / chain];
    const point: Data = {
      type: "scatter",
      mode: "text+markers",
      text: [asText(`${name}: ${time}`)],
      textposition: k ? "bottom center" : "middle right",
      showlegend: false,
      cliponaxis: false,
      x: [xs[k]],
      y: [(100 * arithmetic) / seconds],
      marker: { color, size: 11 },
    };
    const waiting: Data = {
      type: "scatter",
      mode: "lines",
      name: asText(`the limit of its dependent operations: ${name}`),
      x: [ceiling / 100, right],
      y: [ceiling, ceiling],
      line: { color, dash: "dot" },
    };
    return chain > Math.max(arithmetic, traffic) ? [waiting, point] : [point];
  });
  const axis = {
    type: "log",
    dtick: 1,
    gridcolor: "rgba(128, 128, 128, 0.25)",
    automargin: true,
  } as const;
  const layout: Partial<Layout> = {
    height: 330,
    margin: { l: 60, r: 20, t: 25, b: 40 },
    paper_bgcolor: "rgba(0, 0, 0, 0)",
    plot_bgcolor: "rgba(0, 0, 0, 0)",
    legend: { orientation: "h", y: 1, yanchor: "bottom" },
    font: { size: 11 },
    xaxis: { ...axis, title: { text: "intensity: time for arithmetic ÷ time for memory traffic" } },
    yaxis: { ...axis, ticksuffix: "%", title: { text: "share of the peak rate of arithmetic" } },
  };
  return JSON.stringify({ data: [roof, ...marks], layout });
}

function sentence({ name, seconds, arithmetic, traffic, chain }: Roof): string {
  const limit = Math.max(arithmetic, traffic, chain);
  const cause =
    limit === chain
      ? "its longest chain of dependent operations"
      : limit === traffic
        ? "its memory traffic"
        : "its arithmetic";
  const whose = name === "ours" ? "Our" : `${name}’s`;
  return `${whose} gradient runs at ${percent(limit / seconds)} of the limit that ${cause} sets.`;
}

export function Roofline({ state }: { state?: State }) {
  const findings = state?.findings;
  if (findings?.state !== "done") {
    const isComing = findings?.state === "waiting" && !state?.hasEnded;
    return (
      <Message>
        {isComing ? "Timing it beside JAX…" : "It needs times, which a wb.Workbench measures."}
      </Message>
    );
  }
  const points = findings.roofline.filter(({ arithmetic, traffic }) => arithmetic && traffic);
  return points.length === 0 ? (
    <Message>No limit is known for this program on this device.</Message>
  ) : (
    <div className="phi-pane phi-prose phi-roofline">
      <p>{points.map(sentence).join(" ")}</p>
      <Figure json={figure(points)} />
      <small className="phi-key">
        Each point is a whole gradient, with its own arithmetic. One that does less may stand lower
        and still be quicker. Memory traffic counts only the arguments and the results.
      </small>
    </div>
  );
}
