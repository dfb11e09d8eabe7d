/** The derivation, a rewrite at a time; and the rewrites that were declined. */

import { KeyboardEvent, useEffect, useRef, useState } from "react";
import { Copy, Message, usePages } from "../parts/common";
import { Formula } from "../parts/Formula";
import { Side, Trace } from "../trace";
import { ViewProps } from "./props";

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
        <span className="phi-number">{found.line}</span>
        {found.text.trim()}
      </div>
    )
  );
}

export function CalculusView({ trace }: ViewProps) {
  const { rewrites, rules } = trace;
  const [wanted, choose] = useState(0);
  const last = rewrites.length - 1;
  const at = Math.max(0, Math.min(wanted, last));
  const [listed, more] = usePages(rewrites, 200, "rewrites", at + 1);
  const list = useRef<HTMLDivElement>(null);
  useEffect(() => {
    const [pane, item] = [
      list.current,
      list.current?.querySelector<HTMLElement>("[aria-current=true]"),
    ];
    if (pane && item) {
      const lowest = item.offsetTop + item.offsetHeight - pane.clientHeight;
      pane.scrollTop = Math.min(item.offsetTop, Math.max(pane.scrollTop, lowest));
    }
  }, [at]);
  const onKeyDown = (event: KeyboardEvent) => {
    const targets = {
      ArrowLeft: at - 1,
      ArrowUp: at - 1,
      ArrowRight: at + 1,
      ArrowDown: at + 1,
      Home: 0,
      End: last,
    };
    if (event.key in targets) {
      event.preventDefault();
      choose(targets[event.key as keyof typeof targets]);
    }
  };
  const rewrite = rewrites.at(at);
  return (
    <div className="phi-steps" tabIndex={0} onKeyDown={onKeyDown}>
      {rewrite && (
        <div className="phi-bar">
          <button aria-disabled={at === 0} onClick={() => choose(at - 1)}>
            ← Back
          </button>
          <button aria-disabled={at === last} onClick={() => choose(at + 1)}>
            Next →
          </button>
          <span className="phi-hits" title="The arrow keys step too">
            {at + 1} of {rewrites.length}
          </span>
          <Copy text={`${latexOf(rewrite.before)} \\;\\Rightarrow\\; ${latexOf(rewrite.after)}`}>
            Copy as LaTeX
          </Copy>
        </div>
      )}
      <div className="phi-master">
        <div ref={list} className="phi-pane phi-list">
          {listed.map(({ rule, source }, k) => (
            <button key={k} aria-current={k === at} onClick={() => choose(k)}>
              <span>
                {k + 1}. {rule}
              </span>
              <small>{source !== null && `line ${trace.sources[source]?.line}`}</small>
            </button>
          ))}
          {more}
        </div>
        <div className="phi-pane phi-prose">
          {rewrite ? (
            <div className="phi-rewrite">
              <h4>
                {rewrite.rule}: {rules[rewrite.rule]?.title}
              </h4>
              <div className="phi-statement">{rules[rewrite.rule]?.statement}</div>
              <Place trace={trace} source={rewrite.source} />
              <div className="phi-before">
                <small>Before</small>
                <Formula side={rewrite.before} />
              </div>
              <div className="phi-after">
                <small>After</small>
                <Formula side={rewrite.after} />
              </div>
              <small>
                In the pass “{rewrite.pass}”{rewrite.site && `, at ${rewrite.site}`}.
                {rewrite.after.marked && " What changed is in colour."}
              </small>
            </div>
          ) : (
            <Message>No rule was applied.</Message>
          )}
          <Declined trace={trace} />
        </div>
      </div>
    </div>
  );
}

function Declined({ trace }: { trace: Trace }) {
  const reasons = [
    ...trace.loops.flatMap(({ site, source, declined }) =>
      Object.entries(declined).map(([name, why]) => ({ what: `${name}, at ${site}`, why, source })),
    ),
    ...trace.segments.flatMap(({ label, sources, declined }) =>
      declined
        ? [{ what: `symbolic, at ${label}`, why: declined, source: sources.at(0) ?? null }]
        : [],
    ),
  ];
  const [shown, more] = usePages(reasons, 20, "reasons");
  return (
    reasons.length > 0 && (
      <div className="phi-declined">
        <h4>Declined</h4>
        {shown.map(({ what, why, source }, k) => (
          <div key={k}>
            <b>{what}</b>: {why}
            <Place trace={trace} source={source} />
          </div>
        ))}
        {more}
      </div>
    )
  );
}
