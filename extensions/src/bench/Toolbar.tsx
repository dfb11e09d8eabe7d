/** The buttons above the views, and the line that says what happened. */

import { useEffect, useState } from "react";
import { Live, State } from "../live";
import { Copy } from "../parts/common";

interface Props {
  live: Live;
  state: State;
  hasControls: boolean;
  onControls(): void;
}

export function Toolbar({ live, state, hasControls, onControls }: Props) {
  const { running, hasEnded, failure, options, offers, prompt } = state;
  const [hasMore, showMore] = useState(false);
  const button = (name: string, title: string, isOff = false, className = "") => (
    <button
      className={className}
      title={title}
      disabled={isOff || hasEnded}
      onClick={(event) => event.detail < 2 && live.command(name.toLowerCase())}
    >
      {name}
    </button>
  );
  const list = (name: Exclude<keyof typeof offers, "rivals">, label: string, all?: string) => (
    <label>
      {label}
      <select
        aria-label={label}
        value={options[name]}
        onChange={({ target }) => live.choose({ [name]: target.value })}
      >
        {all && <option value="">{all}</option>}
        {offers[name].map((each) => (
          <option key={each}>{each}</option>
        ))}
      </select>
    </label>
  );
  return (
    <div className="phi-toolbar">
      <div className="phi-bar">
        {button("Measure", "Time this config beside JAX, and log it", !!running, "phi-primary")}
        {button("Tune", "Search the decisions that are automatic", !!running, "phi-primary")}
        <label>
          for
          <input
            type="number"
            aria-label="Seconds"
            min={1}
            defaultValue={options.budget}
            onChange={({ target }) => live.choose({ budget: target.valueAsNumber || 0 })}
          />
          s
        </label>
        {button("Stop", "End the search, and keep its best", running !== "tune")}
        <span className="phi-gap" />
        <button disabled={!state.can_undo || hasEnded} onClick={() => live.command("undo")}>
          Undo
        </button>
        {button("Reset", "Make every decision automatic")}
        <Copy text={state.python}>Copy Python</Copy>
        <button aria-pressed={hasMore} onClick={() => showMore(!hasMore)}>
          More
        </button>
        <button aria-pressed={hasControls} onClick={onControls}>
          Controls
        </button>
      </div>
      {hasMore && (
        <div className="phi-bar">
          {list("passes", "Search", "all passes")}
          {list("strategy", "Strategy")}
          {list("schedule", "Schedule")}
          {offers.device.length > 1 && list("device", "Device")}
          <span className="phi-gap" />
          <input
            aria-label="The config’s file"
            defaultValue={options.path}
            onChange={({ target }) => live.choose({ path: target.value })}
          />
          {button("Save", "Write the config to this file")}
          {button("Load", "Read the config from this file")}
        </div>
      )}
      {hasMore && offers.rivals && (
        <div className="phi-bar" role="group" aria-label="Rivals">
          <span>Measure also</span>
          {offers.rivals.map((name) => (
            <label key={name}>
              <input
                type="checkbox"
                checked={options.rivals.includes(name)}
                onChange={({ target }) =>
                  live.choose({
                    rivals: offers.rivals.filter((each) =>
                      each === name ? target.checked : options.rivals.includes(each),
                    ),
                  })
                }
              />
              {name}
            </label>
          ))}
        </div>
      )}
      {(state.status || state.progress.budget) && (
        <div className="phi-bar">
          {state.progress.budget && !hasEnded && <Progress {...state.progress} />}
          <span className="phi-status" role="status">
            {state.status}
          </span>
        </div>
      )}
      {prompt.text && !hasEnded && (
        <div className="phi-bar phi-prompt">
          <span>{prompt.text}</span>
          <button onClick={() => live.command(prompt.command ?? "")}>{prompt.label}</button>
          <button onClick={() => live.command("dismiss")}>No</button>
        </div>
      )}
      {failure.heading && (
        <details className="phi-failure" role="alert">
          <summary>{failure.heading}</summary>
          <pre>{failure.details}</pre>
        </details>
      )}
    </div>
  );
}

/** It goes on between the kernel's reports, which come only with each trial. */
function Progress({ spent = 0, budget = 1 }: State["progress"]) {
  const [ticked, setTicked] = useState({ from: spent, seconds: 0 });
  useEffect(() => {
    let seconds = 0;
    const timer = setInterval(() => setTicked({ from: spent, seconds: (seconds += 0.5) }), 500);
    return () => clearInterval(timer);
  }, [spent]);
  const now = Math.min(budget, spent + (ticked.from === spent ? ticked.seconds : 0));
  return (
    <>
      <progress aria-label="Tuning" value={now} max={budget} />
      <span className="phi-quiet">
        {Math.floor(now)} of {budget} s
      </span>
    </>
  );
}
