/** Where the time goes, and what was done about each loop. */

import { useMemo } from "react";
import { Both, Findings, Placed, Spent } from "../live";
import { Coloured } from "../parts/Coloured";
import { classes, usePages } from "../parts/common";
import { counted, OwnLoop, ownLoops, placeOf, Trace } from "../trace";
import { ViewProps } from "./props";

type Measured = Extract<Findings, { state: "done" }>;

/** Of a longer source, only the lines that take time are listed. */
const LONGEST_SOURCE = 40;
const LEAST_SHARE = 0.005;
const LATE_STAGES = ["whole computation", "sweeps"];

const sentence = (text: string) =>
  `${text.replace(/^(its?|an?|the|what|line|no) /, (x) => x[0].toUpperCase() + x.slice(1))}.`;
const isUnknown = ({ share, isBound }: Spent) => isBound && share > 0.99;

function percent(spent: Spent): string {
  const sign = spent.isBound ? "≤" : spent.time ? "" : "≈";
  const shown = spent.share < LEAST_SHARE ? "<1%" : `${sign}${Math.round(100 * spent.share)}%`;
  return isUnknown(spent) ? "?" : shown;
}

/** The cost model's share for each line, in the program as it is differentiated. */
function estimated({ stages }: Trace): Map<number, number> {
  const late = stages.findIndex(({ pass }) => LATE_STAGES.includes(pass));
  const last = stages.slice(0, late < 0 ? undefined : late).findLast(({ lines }) => lines);
  const shares = new Map<number, number>();
  for (const { source, cost } of last?.lines ?? []) {
    if (source !== undefined && cost) {
      shares.set(source, (shares.get(source) ?? 0) + cost);
    }
  }
  return shares;
}

const guess = (share?: number): Both => ({
  ours: share ? { share } : null,
  jax: null,
});

function verdictOf(trace: Trace, loops: OwnLoop[]): string {
  const count = loops.length;
  const closed = loops.filter((loop) => !(loop.iterates ?? !loop.closed)).length;
  if (trace.failure || trace.stages.length === 0) {
    return `${trace.name} is left to JAX${trace.failure ? `: ${trace.failure}` : ""}.`;
  }
  if (count < 2) {
    const rest = `1 loop, which is ${closed ? "no longer" : "still"} run one iteration at a time`;
    return `${trace.name} has ${count ? rest : "no loop"}.`;
  }
  const left = `${count - closed || "none"} ${count - closed > 1 ? "are" : "is"}`;
  return `${trace.name} has ${count} loops, of which ${left} still run one iteration at a time.`;
}

export function OverviewView(props: ViewProps) {
  const { trace, live, state } = props;
  const findings = state?.findings;
  const measured = findings?.state === "done" ? findings : undefined;
  const shares = useMemo(() => estimated(trace), [trace]);
  const loops = ownLoops(trace);
  const [listed, more] = usePages(loops, 12, "loops");
  const spentIn = (loop: OwnLoop, k: number) =>
    measured?.loops[k] ??
    guess(
      [...new Set([...loop.lines, loop.source ?? -1])].reduce(
        (x, at) => x + (shares.get(at) ?? 0),
        0,
      ),
    );
  return (
    <div className="phi-pane phi-overview" data-state={findings?.state}>
      <p className="phi-verdict">{measured?.verdict ?? verdictOf(trace, loops)}</p>
      {findings?.state === "waiting" && live && <p className="phi-quiet">Timing it beside JAX…</p>}
      {findings?.state === "held" && live && (
        <p className="phi-quiet">
          It has not been run, since {findings.why}.{" "}
          <button onClick={() => live.command("profile")}>Profile</button>
        </p>
      )}
      {measured?.nan ? (
        <p className="phi-callout phi-nan" role="alert">
          <b>{measured.nan.heading}</b> {measured.nan.what} {measured.nan.whose}
        </p>
      ) : (
        findings?.warning && (
          <p className="phi-callout phi-nan" role="alert">
            <b>{findings.warning}</b>
          </p>
        )
      )}
      {measured?.advice && <p className="phi-callout">{measured.advice}</p>}
      {trace.notes.map((note, k) => (
        <p key={k} className="phi-notes">
          Note: {note}.
        </p>
      ))}
      <Heat trace={trace} measured={measured} shares={shares} isLive={!!state} />
      {listed.map((loop, k) => (
        <LoopCard key={k} {...props} loop={loop} number={k} spent={spentIn(loop, k)} />
      ))}
      {more}
    </div>
  );
}

interface HeatProps {
  trace: Trace;
  measured?: Measured;
  shares: Map<number, number>;
  isLive: boolean;
}

function Heat({ trace: { sources }, measured, shares, isLive }: HeatProps) {
  const timed = new Map(measured?.lines.map((line) => [line.source, line]));
  const isHot = ({ ours, jax }: Both) => Math.max(ours?.share ?? 0, jax?.share ?? 0) >= LEAST_SHARE;
  const hasFiles = new Set(sources.map(({ file }) => file)).size > 1;
  const own = sources.map(({ file, line, text }, source): Placed & Both => ({
    ...(measured ? (timed.get(source) ?? guess()) : guess(shares.get(source))),
    source,
    place: hasFiles ? `${file}, line ${line}` : `${line}`,
    text,
  }));
  const isBad = ({ source }: Placed) => source !== null && source === measured?.nan?.source;
  const isLong = own.length > LONGEST_SOURCE;
  const most = ({ ours, jax }: Both) => Math.max(ours?.share ?? 0, (jax?.share ?? 0) / 2);
  const wanted = isLong
    ? own.filter((x) => isHot(x) || isBad(x)).toSorted((a, b) => most(b) - most(a))
    : own.filter(({ text }) => text.trim());
  const elsewhere = measured?.lines.filter((x) => x.source === null && isHot(x)) ?? [];
  const [rows, more] = usePages([...wanted, ...elsewhere], isLong ? 12 : 60, "lines");
  const hasWork = measured?.lines.some(({ ours }) => ours?.isBound);
  const hasJax = measured?.lines.some(({ jax }) => jax);
  return (
    rows.length > 0 && (
      <>
        <div className="phi-heat">
          <table>
            <thead>
              <tr>
                <th>{measured ? "ours" : "work"}</th>
                {hasJax && <th>JAX</th>}
                {hasWork && <th>work</th>}
                <th colSpan={2}>{isLong ? "the costliest lines" : !hasFiles && sources[0].file}</th>
              </tr>
            </thead>
            <tbody>
              {rows.map((row, k) => (
                <tr key={k} className={classes(isBad(row) && "phi-bad")}>
                  <Bar spent={row.ours} className="phi-ours" />
                  {hasJax && <Bar spent={row.jax} className="phi-theirs" />}
                  {hasWork && (
                    <Bar spent={guess(shares.get(row.source ?? -1)).ours} className="phi-work" />
                  )}
                  <td className="phi-number">{row.place}</td>
                  <td className="phi-line">
                    <Coloured text={isLong ? row.text.trim() : row.text} />
                  </td>
                </tr>
              ))}
            </tbody>
          </table>
          {more}
        </div>
        <small className="phi-key">
          {measured
            ? "Each line’s measured share of the time. Lines that run in one kernel cannot be timed " +
              "apart, so theirs is not known (?), or is at most that of their kernels (≤)." +
              (hasWork ? " Work is the line’s estimated share of our arithmetic." : "")
            : `Each line’s estimated share of the arithmetic.${isLive ? "" : " wb.Workbench and wb.profile measure the time."}`}
        </small>
      </>
    )
  );
}

function Bar({ spent, className }: { spent: Spent | null; className: string }) {
  return (
    <td
      className={classes("phi-share", className, spent?.isBound && "phi-bound")}
      title={spent?.time && [timeOf(spent), spent.detail].filter(Boolean).join(": ")}
    >
      <i style={{ width: `${100 * (spent?.share ?? 0)}%` }} />
      <span>{spent && spent.share >= LEAST_SHARE && percent(spent)}</span>
    </td>
  );
}

const timeOf = ({ time, isBound }: Spent) => `${isBound ? "at most " : ""}${time}`;

function LoopCard(props: ViewProps & { loop: OwnLoop; number: number; spent: Both }) {
  const { trace, live, state, go, loop, number, spent } = props;
  const place = placeOf(trace, loop.source);
  const { ours, jax } = spent;
  const iterations =
    loop.trips === null ? "with no fixed trip count" : counted(loop.trips, "iteration");
  const hasControls = live && state?.controls.groups?.some((group) => group.loop === number);
  const time = (own: Spent) => `${timeOf(own)}${own.tape ? `, and stores ${own.tape}` : ""}`;
  return (
    <section className={classes("phi-loop", loop.closed && "phi-closed")}>
      <div className="phi-heading">
        <b>
          Loop{place && ` on ${place}`}, {iterations}
          {ours && !isUnknown(ours) && `: ${percent(ours)} of the ${ours.time ? "time" : "work"}`}
        </b>
        <button onClick={() => go("Derivation", { loop })}>Derivation</button>
        <button onClick={() => go("Phi-calculus", { loop })}>Rewrites</button>
        <button onClick={() => go("IR", { loop })}>IR</button>
        {hasControls && (
          <button onClick={() => live.update({ revealed: { loop: number } })}>Its controls</button>
        )}
      </div>
      <dl>
        {ours?.time && (
          <>
            <dt>Takes</dt>
            <dd>
              {time(ours).replace(/^at/, "At")}. {jax && `In JAX it takes ${time(jax)}.`}
            </dd>
          </>
        )}
        <dt>Done</dt>
        <dd className="phi-done">{loop.done.map(sentence).join(" ") || "Nothing."}</dd>
        {loop.why && (
          <>
            <dt>Not closed</dt>
            <dd>{sentence(loop.why)}</dd>
          </>
        )}
        {loop.advice.length > 0 && (
          <>
            <dt>To try</dt>
            <dd>{loop.advice.join(" ")}</dd>
          </>
        )}
      </dl>
    </section>
  );
}
