/** From the function as it is written to one formula for its derivative. */

import { Fragment, useState } from "react";
import { Copy, Message, usePages } from "../parts/common";
import { Fitted } from "../parts/Formula";
import { Derivation, Equation } from "../trace";
import { ViewProps, whyMissing } from "./props";

/** The steps to the derivative by one argument. The Swell view numbers them alike. */
export const stepsOf = ({ steps, gradients }: Derivation, by: number): Equation[] => [
  ...steps,
  ...(gradients[by]?.steps ?? []),
];

export function By(props: { derivation: Derivation; by: number; choose(by: number): void }) {
  const { gradients } = props.derivation;
  return (
    gradients.length > 1 && (
      <select aria-label="By" value={props.by} onChange={(x) => props.choose(+x.target.value)}>
        {gradients.map(({ by }, k) => (
          <option key={k} value={k}>
            by {by}
          </option>
        ))}
      </select>
    )
  );
}

const aligned = (steps: Equation[]) =>
  `\\begin{aligned}\n${steps.map(({ latex }) => latex.replace(" = ", " &= ")).join(" \\\\\n")}\n\\end{aligned}`;

export function DerivationView({ trace: { derivation, name }, state }: ViewProps) {
  const [chosen, choose] = useState(0);
  const by = derivation?.gradients[chosen] ? chosen : 0;
  const steps = derivation ? stepsOf(derivation, by) : [];
  const [listed, more] = usePages(steps, 60, "steps");
  if (!derivation) {
    return <Message>{whyMissing("the derivation", state)}</Message>;
  }
  const last = steps.at(-1);
  if (!last) {
    return (
      <Message>
        {name} has no derivation in closed notation, since {derivation.why_none}. The Phi-calculus
        view has the derivative of each of its parts.
      </Message>
    );
  }
  const headings = {
    0: "The function",
    [derivation.steps.length]: `Its derivative by ${derivation.gradients[by]?.by}`,
  };
  return (
    <>
      <div className="phi-bar">
        <By {...{ derivation, by, choose }} />
        <Copy text={last.latex}>Copy the result as LaTeX</Copy>
        <Copy text={aligned(steps)}>Copy all the steps</Copy>
      </div>
      <div className="phi-pane phi-prose phi-derivation">
        {listed.map((step, k) => (
          <Fragment key={k}>
            {k in headings && <h4>{headings[k]}</h4>}
            <div className={step === last ? "phi-equation phi-result" : "phi-equation"}>
              <span className="phi-number">{k + 1}</span>
              <div>
                <small>{step.words}</small>
                <Fitted latex={step.latex} text={step.text} />
              </div>
            </div>
          </Fragment>
        ))}
        {more}
        {derivation.runs.length > 0 && <h4>What runs</h4>}
        {derivation.runs.map((sentence, k) => (
          <p key={k}>{sentence}</p>
        ))}
      </div>
    </>
  );
}
