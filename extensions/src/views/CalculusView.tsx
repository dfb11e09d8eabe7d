/** The compiler's rewrites, a step at a time; and the rewrites that were declined. */

import { KeyboardEvent, useEffect, useRef, useState } from "react";
import { Coloured } from "../parts/Coloured";
import { Copy, Message, usePages } from "../parts/common";
import { Formula, Inline } from "../parts/Formula";
import { Split } from "../parts/Split";
import { counted, OwnLoop, ownLoops, placeOf, Side, Trace } from "../trace";
import { NOTATION } from "./notation";
import { Target, ViewProps } from "./props";

type Rewrite = Trace["rewrites"][number];

/** These only tidy a derivative, and there can be hundreds of them. */
const ALGEBRA = ["unit", "constants", "cancel", "collect"];

function latexOf({ latex, text }: Side): string {
  const names: Record<string, string> = {
    "\\": "textbackslash",
    "^": "textasciicircum",
    "~": "textasciitilde",
  };
  return (
    latex ??
    `\\text{${text.replace(/[\\^~&%$#_{}]/g, (c) => (names[c] ? `\\${names[c]}{}` : `\\${c}`))}}`
  );
}

function Place({ trace, source }: { trace: Trace; source: number | null }) {
  const found = source === null ? undefined : trace.sources[source];
  return (
    found && (
      <div className="phi-place">
        <span className="phi-number">{placeOf(trace, source)}</span>
        <Coloured text={found.text.trim()} />
      </div>
    )
  );
}

const isOf = ({ sites, source, lines }: OwnLoop, step: Rewrite) =>
  sites.includes(step.site) || [source, ...lines].includes(step.source ?? -1);

function uses({ rules }: Trace, { rule, before, after }: Rewrite): string {
  const sides = [before, after].filter(({ latex }) => latex !== null);
  const texts = sides.flatMap((side) => [side, ...side.where]).map(({ text }) => text);
  return [rules[rule]?.statement, ...texts].join(" ");
}

export function CalculusView({ trace, target, isShown }: ViewProps) {
  const loops = ownLoops(trace);
  const [own, setOwn] = useState<{ after?: Target; loop: number; at: number }>({ loop: -1, at: 0 });
  const asked = loops.findIndex(({ sites }) => sites[0] === target?.loop.sites[0]);
  const place = own.after === target ? own : { after: target, loop: asked, at: 0 };
  const [hasAlgebra, showAlgebra] = useState(false);
  const loop: OwnLoop | undefined = loops[place.loop];
  const within = trace.rewrites.filter((step) => !loop || isOf(loop, step));
  const [hasMachine, showMachine] = useState(false);
  const steps = within.filter(
    (step) => (hasAlgebra || !ALGEBRA.includes(step.rule)) && (hasMachine || !step.is_for_machine),
  );
  const machine = within.filter((step) => step.is_for_machine).length;
  const algebra = within.filter(({ rule }) => ALGEBRA.includes(rule)).length;
  const last = steps.length - 1;
  const at = Math.max(0, Math.min(place.at, last));
  const choose = (at: number) => setOwn({ ...place, at: Math.max(0, Math.min(at, last)) });
  const [listed, more] = usePages(steps, 200, "steps", at + 1);
  const [frame, list] = [useRef<HTMLDivElement>(null), useRef<HTMLDivElement>(null)];
  useEffect(() => {
    // A docked panel that appears by itself must not take the keys from a cell.
    if (isShown && document.activeElement?.closest(".phi-viewer")) {
      frame.current?.focus({ preventScroll: true });
    }
  }, [frame, isShown]);
  useEffect(() => {
    const [pane, item] = [
      list.current,
      list.current?.querySelector<HTMLElement>("[aria-current=true]"),
    ];
    if (pane && item) {
      const lowest = item.offsetTop + item.offsetHeight - pane.clientHeight;
      pane.scrollTop = Math.min(item.offsetTop, Math.max(pane.scrollTop, lowest));
    }
  }, [list, at]);
  const onKeyDown = (event: KeyboardEvent) => {
    const moves = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, Home: -at, End: last };
    if (event.key in moves && !(event.target as Element).matches("select, [role=separator]")) {
      event.preventDefault();
      choose(at + moves[event.key as keyof typeof moves]);
    }
  };
  const step = steps.at(at);
  return (
    <div ref={frame} className="phi-steps" tabIndex={0} onKeyDown={onKeyDown}>
      <div className="phi-bar">
        <button aria-disabled={at === 0} onClick={() => choose(at - 1)}>
          ← Back
        </button>
        <button aria-disabled={at >= last} onClick={() => choose(at + 1)}>
          Next →
        </button>
        <span className="phi-hits" title="The arrow keys step too">
          {Math.min(at + 1, steps.length)} of {steps.length}
        </span>
        {loops.length > 0 && (
          <select
            aria-label="Part"
            value={place.loop}
            onChange={(event) => setOwn({ ...place, loop: +event.target.value, at: 0 })}
          >
            <option value={-1}>the whole program</option>
            {loops.map(({ source }, k) => (
              <option key={k} value={k}>
                loop on {placeOf(trace, source)}
              </option>
            ))}
          </select>
        )}
        {algebra > 0 && (
          <label title="Steps that only tidy a derivative">
            <input type="checkbox" checked={hasAlgebra} onChange={() => showAlgebra(!hasAlgebra)} />
            algebra ({algebra})
          </label>
        )}
        {machine > 0 && (
          <label title="Steps that choose how the machine runs a sum or a loop">
            <input type="checkbox" checked={hasMachine} onChange={() => showMachine(!hasMachine)} />
            machine ({machine})
          </label>
        )}
        {step && (
          <Copy text={`${latexOf(step.before)} \\;\\Rightarrow\\; ${latexOf(step.after)}`}>
            Copy as LaTeX
          </Copy>
        )}
      </div>
      <Split sizes={[24, 76]}>
        <div ref={list} className="phi-pane phi-list">
          {listed.map(({ rule, source }, k) => (
            <button key={k} aria-current={k === at} onClick={() => choose(k)}>
              <span>
                {trace.rewrites.indexOf(listed[k]) + 1}. {rule}
              </span>
              <small>{source !== null && `line ${trace.sources[source]?.line}`}</small>
            </button>
          ))}
          {more}
        </div>
        <div key={at} className="phi-pane phi-prose">
          {step ? (
            <Step trace={trace} step={step} earlier={steps.slice(0, at)} />
          ) : (
            <Message>No rule was applied.</Message>
          )}
          <Declined trace={trace} loop={loop} />
        </div>
      </Split>
    </div>
  );
}

const nodes = ({ size }: Side) =>
  size &&
  `: a tree of ${counted(size.tree, "node")}, and a DAG of ${size.dag.toLocaleString("en")}`;

function Step({ trace, step, earlier }: { trace: Trace; step: Rewrite; earlier: Rewrite[] }) {
  const [rule, text] = [trace.rules[step.rule], uses(trace, step)];
  const fresh = NOTATION.filter(
    ({ found }) => found.test(text) && !earlier.some((each) => found.test(uses(trace, each))),
  );
  const [first, second] =
    step.rule === "derivative" ? ["The value", "Its derivative"] : ["Before", "After"];
  return (
    <div className="phi-rewrite">
      <h4>{rule?.title.includes(step.rule) ? rule.title : `${step.rule}: ${rule?.title}`}</h4>
      <div className="phi-statement">{rule?.statement}</div>
      {fresh.length > 0 && (
        <div className="phi-notation">
          {fresh.map(({ latex, meaning }) => (
            <div key={latex}>
              <Inline latex={latex} /> is {meaning}.
            </div>
          ))}
        </div>
      )}
      <Place trace={trace} source={step.source} />
      <div className="phi-before">
        <small>
          {first}
          {nodes(step.before)}
        </small>
        <Formula side={step.before} />
      </div>
      <div className="phi-after">
        <small>
          {second}
          {nodes(step.after)}
        </small>
        <Formula side={step.after} />
      </div>
      {step.after.marked && <small>What the other side does not have is in colour.</small>}
    </div>
  );
}

function Declined({ trace, loop }: { trace: Trace; loop?: OwnLoop }) {
  const loops = trace.loops.filter(({ site }) => !loop || loop.sites.includes(site));
  const reasons = [
    ...loops.flatMap(({ source, declined }) =>
      Object.entries(declined).map(([what, why]) => ({ what, why, source })),
    ),
    ...trace.segments.flatMap(({ sources, declined }) =>
      declined && !loop ? [{ what: "symbolic", why: declined, source: sources.at(0) ?? null }] : [],
    ),
  ];
  const [shown, more] = usePages(reasons, 20, "reasons");
  return (
    reasons.length > 0 && (
      <details className="phi-declined">
        <summary>Rewrites that were declined ({reasons.length})</summary>
        {shown.map(({ what, why, source }, k) => (
          <p key={k}>
            <b>{what.replaceAll("_", " ")}</b>
            {source !== null && `, ${placeOf(trace, source)}`}: {why}.
          </p>
        ))}
        {more}
      </details>
    )
  );
}
