/** The trace, as docs/log.md describes it. It may come from a file, so it is checked. */

import * as v from "valibot";

export const MIME_TYPE = "application/vnd.phi-workbench.trace";
const FORMAT = "phi-workbench trace";
const VERSION = 1;

const [text, count] = [v.string(), v.number()];
const place = v.nullable(count);
const size = v.object({ tree: count, dag: count, operations: count });
const choice = v.union([v.boolean(), count, text]);
const changes = v.record(text, choice);

const line = v.object({
  text,
  kind: text,
  source: v.optional(count),
  defines: v.optional(v.array(text), []),
  uses: v.optional(v.array(v.tuple([count, count])), []),
  segment: v.optional(count),
  cost: v.optional(count),
});

const side = v.object({
  text,
  latex: v.nullable(text),
  marked: v.nullable(text),
  size: v.nullable(size),
  rows: v.optional(v.array(text)),
  where: v.optional(v.array(v.object({ text, latex: text, words: v.nullable(text) })), []),
});

const ownLoop = v.object({
  sites: v.array(text),
  source: place,
  lines: v.array(count),
  trips: place,
  closed: v.boolean(),
  iterates: v.optional(v.boolean()),
  done: v.array(text),
  why: v.nullable(text),
  advice: v.array(text),
});

const segment = v.object({
  label: text,
  operations: count,
  sources: v.array(count),
  inputs: v.array(text),
  outputs: v.array(text),
  reused: count,
  reuse: v.array(v.tuple([text, count])),
  boundary: text,
  declined: v.nullable(text),
  split: v.nullable(changes),
  merge: v.nullable(changes),
  swell: v.object({
    primal_before: size,
    primal_after: size,
    derivative_before: size,
    derivative_after: size,
  }),
});

const equation = v.object({
  text,
  latex: text,
  words: text,
  size: v.object({ shown: count, tree: count, dag: count }),
});

const derivation = v.object({
  why_none: v.nullable(text),
  steps: v.array(equation),
  gradients: v.array(v.object({ by: text, steps: v.array(equation) })),
  runs: v.array(text),
});

export type KernelPart = { inside: KernelPart[] } & (
  | { kind: "loop"; iterations: number | null; is_reversed: boolean; stored_bytes: number }
  | { kind: "chunks"; size: number; members: number; lanes: number; is_threaded: boolean }
);

const inside: v.GenericSchema<KernelPart[]> = v.lazy(() =>
  v.array(
    v.variant("kind", [
      v.object({
        kind: v.literal("loop"),
        inside,
        iterations: place,
        is_reversed: v.boolean(),
        stored_bytes: count,
      }),
      v.object({
        kind: v.literal("chunks"),
        inside,
        size: count,
        members: count,
        lanes: count,
        is_threaded: v.boolean(),
      }),
    ]),
  ),
);

const code = v.object({ text, sources: v.array(place), length: count });

const kernel = v.object({
  sources: v.array(count),
  decisions: v.array(text),
  processor: text,
  /** Only a CUDA kernel has this. Its last three fields are from `ptxas`, if that was there. */
  launch: v.optional(
    v.object({
      threads: count,
      block: count,
      registers: v.optional(count),
      spill_stores: v.optional(count),
      spill_loads: v.optional(count),
    }),
  ),
  width: count,
  scratch_bytes: count,
  parts: inside,
  nest: code,
  llvm: code,
  assembly: code,
});

const trace = v.object({
  name: text,
  config: v.object({ segment_limit: count }),
  failure: v.nullable(text),
  notes: v.array(text),
  sources: v.array(v.object({ file: text, line: count, text })),
  stages: v.array(v.object({ pass: text, help: text, lines: v.nullable(v.array(line)) })),
  rules: v.record(text, v.object({ title: text, statement: text })),
  rewrites: v.array(
    v.object({
      pass: text,
      rule: text,
      site: text,
      source: place,
      is_for_machine: v.optional(v.boolean()),
      before: side,
      after: side,
    }),
  ),
  loops: v.array(
    v.object({
      site: text,
      source: place,
      trips: place,
      closed: v.boolean(),
      steps: v.array(text),
      declined: v.record(text, text),
    }),
  ),
  own_loops: v.optional(v.array(ownLoop)),
  segments: v.array(segment),
  segmented: v.array(line),
  code: v.nullable(text),
  scheduled_code: v.nullable(text),
  xla: v.nullable(
    v.object({
      stablehlo: text,
      hlo: text,
      fusions: v.array(v.object({ name: text, type: text, kind: text, calls: text })),
    }),
  ),
  derivation: v.nullish(derivation),
  kernels: v.nullish(v.array(kernel)),
  limits: v.nullable(
    v.array(
      v.object({
        limit: count,
        segments: count,
        primal_tree: count,
        primal_dag: count,
        derivative_tree: count,
        derivative_dag: count,
      }),
    ),
  ),
});

export type Trace = v.InferOutput<typeof trace>;
export type Line = v.InferOutput<typeof line>;
export type Segment = v.InferOutput<typeof segment>;
export type Side = v.InferOutput<typeof side>;
export type OwnLoop = v.InferOutput<typeof ownLoop>;
export type Derivation = v.InferOutput<typeof derivation>;
export type Equation = v.InferOutput<typeof equation>;
export type Kernel = v.InferOutput<typeof kernel>;
export type Choice = v.InferOutput<typeof choice>;
export type Changes = v.InferOutput<typeof changes>;

/** The trace, or an error that says what is wrong with it. */
export function parseTrace(json: string): Trace | Error {
  let data;
  try {
    data = JSON.parse(json);
  } catch (error) {
    return new Error(`This is not a trace: it is not valid JSON (${(error as Error).message}).`);
  }
  if (data?.format !== FORMAT) {
    return new Error("This is JSON, but not a trace of phi-workbench.");
  }
  if (data.version !== VERSION) {
    return new Error(
      `This trace has format version ${data.version}, and this release reads ${VERSION}. ` +
        "Upgrade phi-workbench to open it.",
    );
  }
  const result = v.safeParse(trace, data, { abortEarly: true });
  if (result.success) {
    return result.output;
  }
  const [issue] = result.issues;
  return new Error(`This trace is damaged at ${v.getDotPath(issue)}: ${issue.message}.`);
}

export function counted(count: number, noun: string): string {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

/** A line by its number, with its cell; or with its file, if the trace has several. */
export function placeOf({ sources }: Trace, source: number | null): string {
  const found = sources[source ?? -1];
  const isNamed = /^cell \[/.test(found?.file) || sources[0]?.file !== sources.at(-1)?.file;
  return found ? `line ${found.line}${isNamed ? ` of ${found.file}` : ""}` : "";
}

/** The program's loops. A trace of the first release does not tell them from those made of them. */
export function ownLoops({ own_loops, loops }: Trace): OwnLoop[] {
  return (
    own_loops ??
    loops.map(({ site, steps, declined, ...rest }) => {
      const why = (!rest.closed && declined.close) || null;
      return { ...rest, sites: [site], lines: [], done: steps, why, advice: [] };
    })
  );
}

export function summary(trace: Trace): string {
  const [{ name, failure, rewrites, segments }, loops] = [trace, ownLoops(trace)];
  const closed = loops.filter((loop) => loop.closed).length;
  return failure
    ? `${name} is left to JAX: ${failure}`
    : `${name}: ${loops.length ? `${closed} of ${counted(loops.length, "loop")} closed, ` : ""}` +
        `${counted(rewrites.length, "rewrite")}, ${counted(segments.length, "segment")}`;
}
