/** The decisions that apply to the program, in the order that the kernel gives them. */

import { useEffect, useRef, useState } from "react";
import { Control, ControlGroup, Live, State } from "../live";
import { classes, Message, usePages } from "../parts/common";
import { Coloured } from "../parts/Coloured";
import { Choice } from "../trace";

const shown = (choice: Choice | null) =>
  typeof choice === "boolean" ? (choice ? "on" : "off") : (choice ?? "").toLocaleString("en");

export function Controls({ live, state }: { live: Live; state: State }) {
  const [typed, setTyped] = useState("");
  const words = typed.toLowerCase().replaceAll("_", " ");
  const matches = (group: ControlGroup, { name, help }: Control) =>
    `${group.title} ${name.replaceAll("_", " ")} ${help}`.toLowerCase().includes(words);
  const all = (state.controls.groups ?? [])
    .map((group) => ({ ...group, rows: group.rows.filter((row) => matches(group, row)) }))
    .filter(({ rows }) => rows.length);
  const isLine = ({ source, loop }: ControlGroup) => source !== null && loop === null;
  const [lines, more] = usePages(all.filter(isLine), 6, "lines");
  const groups = all.filter((group) => !isLine(group) || lines.includes(group));
  return (
    <div className="phi-controls">
      <div className="phi-bar">
        <input
          type="search"
          placeholder="Find a decision"
          value={typed}
          onChange={({ target }) => setTyped(target.value)}
        />
      </div>
      <div className="phi-pane">
        {groups.map((group, k) => (
          <div key={`${group.title} ${group.source} ${group.loop}`}>
            <Group
              {...{ group, live, state }}
              isOpen={!!typed || group.loop !== null || k === 0}
              size={typed ? 30 : 5}
            />
            {group === lines.at(-1) && more}
          </div>
        ))}
        {groups.length === 0 && <Message>No decision matches.</Message>}
      </div>
    </div>
  );
}

interface GroupProps {
  group: ControlGroup;
  live: Live;
  state: State;
  isOpen: boolean;
  size: number;
}

function Group({ group, live, state, isOpen, size }: GroupProps) {
  const { trace, revealed } = state;
  const isSet = ({ manual, tuned }: Control) => manual !== null || tuned !== null;
  const [rows, more] = usePages(group.rows, size, "decisions", group.rows.findLastIndex(isSet) + 1);
  const fold = useRef<HTMLDetailsElement>(null);
  const isRevealed = group.loop !== null && revealed?.loop === group.loop;
  useEffect(() => {
    const [element, pane] = [fold.current, fold.current?.closest(".phi-pane")];
    if (isRevealed && element && pane) {
      element.open = true;
      pane.scrollTop = element.offsetTop;
    }
  }, [isRevealed, revealed]);
  const line = trace instanceof Error ? undefined : trace?.sources[group.source ?? -1];
  const count = group.rows.filter(isSet).length;
  return (
    <details
      ref={fold}
      open={isOpen}
      className={classes("phi-group", isRevealed && "phi-revealed")}
    >
      <summary>
        <b>{group.title}</b>
        {count > 0 && <span className="phi-badge">{count} set</span>}
        {line && (
          <div className="phi-place" title={line.text.trim()}>
            <Coloured text={line.text.trim()} />
          </div>
        )}
      </summary>
      {rows.map((row) => (
        <Row key={row.key} row={row} live={live} isOff={state.hasEnded} />
      ))}
      {more}
    </details>
  );
}

export function Row({ row, live, isOff }: { row: Control; live: Live; isOff: boolean }) {
  const { key, name, help, detail, choices, manual, tuned, compared, estimated, measured } = row;
  const usual = row.default === null ? "default" : `default: ${shown(row.default)}`;
  const [own, plain] = compared.map(shown);
  return (
    <div className={classes("phi-row", manual !== null && "phi-manual")} data-key={key}>
      <label title={key}>
        <span>
          {name.replaceAll("_", " ")} <small>{detail}</small>
        </span>
        <select
          disabled={isOff}
          value={manual === null ? -1 : choices.indexOf(manual)}
          onChange={({ target }) => live.decide({ [key]: choices[+target.value] ?? null })}
        >
          <option value={-1}>{tuned === null ? usual : `tuned: ${shown(tuned)}`}</option>
          {choices.map((choice, k) => (
            <option key={k} value={k}>
              {shown(choice)}
            </option>
          ))}
        </select>
      </label>
      <small>{help}</small>
      {(estimated || measured) && (
        <div className="phi-gain">
          <i>{own}</i> against <i>{plain}</i>:{" "}
          {estimated && <span title="For the work at this site">{estimated} estimated</span>}
          {estimated && measured && ", "}
          {measured && <b title="For the whole gradient">{measured} measured</b>}
        </div>
      )}
    </div>
  );
}
