/** Where each node and edge of a graph goes. Graphviz is given their sizes, and none of their text. */

import type { Graph, Viz } from "@viz-js/viz";
import { libraries } from "../libraries";
import { Line } from "../trace";
import { Branch, isActive, isPhi } from "./outline";

export interface Box {
  x: number;
  y: number;
  width: number;
  height: number;
}

export interface Node {
  id: string;
  label: string;
  title: string;
  start: number;
  end: number;
  shape: "value" | "phi" | "parameter" | "folded" | "region";
  isActive: boolean;
  segment?: number;
  /** Its estimated share of the work. */
  cost: number;
  /** The key of the fold that a click on it opens or closes. */
  fold?: string;
}

export interface Edge {
  from: Node;
  to: Node;
  /** It carries a value to a loop's next iteration. */
  isBack: boolean;
}

export interface Drawing {
  box: Box;
  nodes: (Node & Box)[];
  edges: (Edge & { path: string })[];
}

/** Past this many nodes, the layout would hold the page up. */
export const MOST_NODES = 600;
const MOST_PARAMETERS = 24;
const LONGEST_LABEL = 30;
const LEAST_COST = 0.02;
const [CHARACTER, POINTS_PER_INCH] = [6.7, 72];

type Cluster = NonNullable<Graph["subgraphs"]>[number];

const shortened = (label: string) =>
  label.length > LONGEST_LABEL ? `${label.slice(0, LONGEST_LABEL - 1)}…` : label;

function labelOf({ kind, defines, text }: Line): string {
  const names = defines.map((name) => name.replace("*", "")).join(", ");
  const symbol = { phi: "φ", entry: "φL", exit: "φL'" }[kind];
  const what = typeof symbol === "string" ? symbol : (/= (segment_\d+)/.exec(text)?.[1] ?? kind);
  return names ? `${names} = ${what}` : what;
}

/** The nodes that are seen with these folds, and the clusters that they are in. */
class Scene {
  readonly nodes: Node[] = [];
  /** For each row, the node that shows each value that it defines. */
  readonly owners: Node[][] = [];

  constructor(
    private readonly open: Set<string>,
    private readonly lines: Line[],
  ) {}

  cluster(branches: Branch[], isWhole = false): Required<Pick<Cluster, "nodes" | "subgraphs">> {
    const [own, subgraphs] = [[] as Node[], [] as Cluster[]];
    for (const branch of branches) {
      if (!this.open.has(branch.key)) {
        own.push(this.closed(branch));
        continue;
      }
      const [heads, inner] = [this.heads(branch), this.cluster(branch.children)];
      inner.nodes.unshift(...heads.map(sized));
      if (isWhole) {
        return inner;
      }
      const label = shortened(`▾ ${branch.label.replace(/(\(.*)?:$/, "")}`);
      const { id } = this.add(branch, { id: `cluster_${branch.key}`, label, shape: "region" });
      const graphAttributes = { label: "m".repeat(label.length + 1), labeljust: "l" };
      subgraphs.push({ name: id, graphAttributes, ...inner });
    }
    return { nodes: own.map(sized), subgraphs };
  }

  private add(branch: Branch, own: Partial<Node> & Pick<Node, "label" | "shape">): Node {
    const { key, start, end, line, children } = branch;
    const node = {
      id: key,
      title: branch.label,
      start,
      end,
      isActive: isActive(line),
      segment: line?.segment,
      cost: 0,
      fold: children.length ? key : undefined,
      ...own,
    };
    this.nodes.push(node);
    return node;
  }

  private closed(branch: Branch): Node {
    const { line, children, start, end } = branch;
    const isOperation = line && (line.defines.length > 0 || line.kind === "return");
    const label = isOperation && line.kind !== "func" ? labelOf(line) : branch.label;
    const cost = this.lines.slice(start, end).reduce((sum, own) => sum + (own.cost ?? 0), 0);
    const share = cost < LEAST_COST ? "" : ` ${Math.round(100 * cost)}%`;
    const node = this.add(branch, {
      label: shortened((children.length ? "▸ " : "") + label.replace(/:$/, "")) + share,
      cost,
      shape: children.length ? "folded" : isPhi(line) ? "phi" : "value",
    });
    for (let row = start; row < end; row++) {
      this.owners[row] = [node];
    }
    return node;
  }

  /** What the first line of an open region defines: parameters, or a segment's results. */
  private heads(branch: Branch): Node[] {
    const { line, key, start } = branch;
    if (!line?.defines.length) {
      return [];
    }
    const isFunction = line.kind === "func";
    const many =
      line.defines.length > MOST_PARAMETERS ? [`${line.defines.length} parameters`] : null;
    this.owners[start] = (isFunction ? (many ?? line.defines) : [labelOf(line)]).map((name, slot) =>
      this.add(branch, {
        id: `${key}p${slot}`,
        label: shortened(name.replace("*", "")),
        shape: isFunction ? "parameter" : "value",
        isActive: isFunction && !many ? name.endsWith("*") : isActive(line),
        end: start + 1,
        fold: undefined,
      }),
    );
    return this.owners[start];
  }

  edges(lines: Line[]): Edge[] {
    const found = new Map<string, Edge>();
    lines.forEach((line, row) => {
      for (const [origin, slot] of line.uses) {
        const [from, to] = [
          this.owners[origin]?.[slot] ?? this.owners[origin]?.[0],
          this.owners[row]?.[0],
        ];
        if (from && to && from !== to) {
          found.set(`${from.id} ${to.id}`, { from, to, isBack: origin > row });
        }
      }
    });
    return [...found.values()];
  }
}

function sized({ id, label }: Node) {
  return { name: id, attributes: { width: (CHARACTER * label.length + 16) / POINTS_PER_INCH } };
}

/** The part of Graphviz's `json0` that is read. */
interface Placed {
  bb: string;
  objects?: { name: string; bb?: string; pos?: string; width?: string; height?: string }[];
  edges?: { id: string; pos?: string }[];
}

let graphviz: Promise<Viz> | undefined;

/** The drawing, or the number of nodes if there are too many to draw. */
export async function draw(
  lines: Line[],
  roots: Branch[],
  open: Set<string>,
): Promise<Drawing | number> {
  const scene = new Scene(open, lines);
  const whole = scene.cluster(roots, roots.length === 1);
  if (scene.nodes.length > MOST_NODES) {
    return scene.nodes.length;
  }
  const edges = scene.edges(lines);
  graphviz ??= libraries.viz().then((module) => module.instance());
  const graph: Graph = {
    ...whole,
    // The limits bound the time that a wide graph takes.
    graphAttributes: {
      ranksep: 0.22,
      nodesep: 0.15,
      fontname: "Courier",
      fontsize: 11,
      nslimit: 4,
      mclimit: 0.5,
      newrank: true,
    },
    nodeAttributes: { shape: "box", label: "", fixedsize: true, height: 0.28 },
    edgeAttributes: { arrowsize: 0.5 },
    edges: edges.map(({ from, to, isBack }, id) => ({
      tail: from.id,
      head: to.id,
      attributes: { id, constraint: !isBack },
    })),
  };
  const json = (await graphviz).renderString(graph, { format: "json0", yInvert: true });
  const placed: Placed = JSON.parse(json);
  const boxes = new Map(placed.objects?.map((object) => [object.name, boxOf(object)]));
  return {
    box: boxOf(placed),
    nodes: scene.nodes.flatMap((node) => {
      const box = boxes.get(node.id);
      return box ? [{ ...node, ...box }] : [];
    }),
    edges: (placed.edges ?? []).flatMap(({ id, pos }) =>
      pos ? [{ ...edges[Number(id)], path: pathOf(pos) }] : [],
    ),
  };
}

function boxOf(object: { bb?: string; pos?: string; width?: string; height?: string }): Box {
  const [a, b, c, d] = (object.bb ?? object.pos ?? "0,0,0,0").split(",").map(Number);
  if (!object.pos) {
    return { x: a, y: Math.min(b, d), width: c - a, height: Math.abs(d - b) };
  }
  const [width, height] = [object.width, object.height].map((x) => POINTS_PER_INCH * Number(x));
  return { x: a - width / 2, y: b - height / 2, width, height };
}

/** From "e,tip start control control end ...". */
function pathOf(spline: string): string {
  const [tip, start, ...rest] = spline.split(" ");
  return `M${start}C${rest.join(" ")}L${tip.slice(2)}`;
}
