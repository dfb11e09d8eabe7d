/** A program's graph, which pans and zooms. */

import { select } from "d3-selection";
import { zoom, zoomIdentity, zoomTransform } from "d3-zoom";
import { CSSProperties, useCallback, useEffect, useId, useMemo, useRef } from "react";
import { classes, useAsync } from "../parts/common";
import { counted } from "../trace";
import { Box, draw, MOST_NODES, Node } from "./layout";
import { colourOf, firstRow, markOf, Program } from "./state";
import { saveSvg } from "./svg";

/** A graph opens no smaller than this, so that it can be read. */
const READABLE = 0.8;
const MARGIN = 12;

export function Graph({ program, name }: { program: Program; name: string }) {
  const { lines, roots, open, marks, selected } = program;
  const { value, error } = useAsync(
    useCallback(() => draw(lines, roots, open), [lines, roots, open]),
  );
  const drawing = typeof value === "object" ? value : undefined;
  const svg = useRef<SVGSVGElement>(null);
  const arrow = useId();
  const zooming = useMemo(
    () =>
      zoom<SVGSVGElement, unknown>()
        .scaleExtent([0.01, 4])
        // The wheel alone is left to scroll the notebook.
        .filter((event) =>
          event.type === "wheel" ? event.ctrlKey || event.metaKey : !event.button,
        )
        .wheelDelta(
          (event) => -Math.sign(event.deltaY) * Math.min(0.3, Math.abs(event.deltaY) / 50),
        )
        .on("zoom", function ({ transform }) {
          this.querySelector(".phi-scene")?.setAttribute("transform", transform);
        }),
    [],
  );

  const centre = useCallback(
    (x: number, y: number, scale: number) => {
      const element = svg.current;
      if (element) {
        const middle = zoomIdentity.translate(element.clientWidth / 2, element.clientHeight / 2);
        zooming.transform(select(element), middle.scale(scale).translate(-x, -y));
      }
    },
    [zooming],
  );
  const fit = useCallback(
    (box: Box, least: number) => {
      const [width, height] = [svg.current?.clientWidth ?? 0, svg.current?.clientHeight ?? 0];
      const whole = Math.min((width - 2 * MARGIN) / box.width, (height - 2 * MARGIN) / box.height);
      const scale = Math.max(least, Math.min(1, whole));
      const y = Math.min(box.height / 2, (height / 2 - (least && 3 * MARGIN)) / scale);
      centre(box.x + box.width / 2, box.y + y, scale);
    },
    [centre],
  );
  const scaleBy = (factor: number) => svg.current && zooming.scaleBy(select(svg.current), factor);

  // What was last folded or selected is kept in sight. At first, it is a segment, or else what costs most.
  const sight = useRef<number | undefined>(undefined);
  const isPlaced = useRef(false);
  const look = useCallback(
    (row: number | undefined) => {
      const element = svg.current;
      const node = drawing?.nodes.findLast(
        (x) => row !== undefined && x.start <= row && row < x.end,
      );
      if (element && node) {
        const now = zoomTransform(element);
        const [x, y] = now.apply([node.x + node.width / 2, node.y]);
        if (x < 0 || x > element.clientWidth || y < 0 || y > element.clientHeight - 60) {
          centre(node.x + node.width / 2, node.y, now.k);
        }
      }
    },
    [drawing, centre],
  );
  useEffect(() => {
    const element = svg.current;
    if (!element || !drawing) {
      return;
    }
    select(element).call(zooming).on("dblclick.zoom", null);
    // A panel or an output that is not in sight has no size yet.
    const observer = new ResizeObserver(() => {
      if (element.clientWidth && !isPlaced.current) {
        isPlaced.current = true;
        fit(drawing.box, READABLE);
        const [costliest] = drawing.nodes.toSorted((a, b) => b.cost - a.cost);
        const first = drawing.nodes.find(({ segment }) => segment !== undefined) ?? costliest;
        look(sight.current ?? first?.start);
      }
    });
    observer.observe(element);
    look(sight.current);
    return () => observer.disconnect();
  }, [drawing, zooming, fit, look]);
  useEffect(() => {
    if (selected && !svg.current?.matches(":hover")) {
      look((sight.current = firstRow(lines, selected)));
    }
  }, [lines, selected, look]);

  const shape = (node: Node & Box) => {
    const { id, x, y, width, height, fold, start, end, segment } = node;
    const isRegion = node.shape === "region";
    const pointing = program.pointing(segment === undefined ? { start, end } : { segment });
    const toggle = () => fold && ((sight.current = start), program.toggle(fold));
    return (
      <g
        key={id}
        className={classes(
          `phi-node phi-is-${node.shape}`,
          colourOf(segment),
          node.isActive && !isRegion && "phi-active",
          !isRegion && markOf(marks, start, end),
        )}
        style={{ "--phi-cost": `${Math.round(70 * Math.sqrt(node.cost))}%` } as CSSProperties}
        {...(isRegion ? {} : pointing)}
        onClick={fold ? toggle : pointing.onClick}
      >
        <title>{node.title}</title>
        <rect x={x} y={y} width={width} height={height} rx={node.shape === "phi" ? 10 : 3} />
        <text x={isRegion ? x + 6 : x + width / 2} y={y + (isRegion ? 15 : 14)}>
          {node.label}
        </text>
      </g>
    );
  };

  return (
    <div className="phi-pane phi-graph">
      <svg ref={svg} role="img" aria-label={`The graph of ${name}`}>
        <marker
          id={arrow}
          viewBox="0 0 8 8"
          refX="8"
          refY="4"
          markerWidth="6"
          markerHeight="6"
          markerUnits="userSpaceOnUse"
          orient="auto"
        >
          <path className="phi-arrow" d="M0,0L8,4L0,8z" />
        </marker>
        <g className="phi-scene">
          {drawing?.nodes
            .filter((node) => node.shape === "region")
            .reverse()
            .map(shape)}
          {drawing?.edges.map(({ from, to, path, isBack }) => (
            <path
              key={`${from.id} ${to.id}`}
              className={classes("phi-edge", isBack && "phi-back", from.isActive && "phi-active")}
              d={path}
              markerEnd={`url(#${arrow})`}
            />
          ))}
          {drawing?.nodes.filter((node) => node.shape !== "region").map(shape)}
        </g>
      </svg>
      {drawing ? (
        <div className="phi-corner">
          <button aria-label="Zoom in" title="Or Ctrl and the wheel" onClick={() => scaleBy(1.4)}>
            +
          </button>
          <button aria-label="Zoom out" onClick={() => scaleBy(1 / 1.4)}>
            −
          </button>
          <button onClick={() => fit(drawing.box, 0)}>Fit</button>
          <button onClick={() => svg.current && saveSvg(svg.current, drawing.box, name)}>
            SVG
          </button>
        </div>
      ) : (
        <p className="phi-corner phi-quiet">
          {error?.message ??
            (typeof value === "number"
              ? `${counted(value, "node")} are open, and up to ${MOST_NODES} are drawn. Fold some.`
              : "Laying out…")}
        </p>
      )}
    </div>
  );
}
