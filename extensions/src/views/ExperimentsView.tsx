/** The log as a table, with plots of the rows that are listed, and a diff of two that are picked. */

import { useCallback, useDeferredValue, useMemo, useState } from "react";
import { Live, LogRow } from "../live";
import { Message, Problem, useAsync, usePages } from "../parts/common";
import { Diff } from "../parts/Diff";
import { Figure } from "../parts/Figure";
import { Split } from "../parts/Split";
import { counted } from "../trace";
import { ViewProps } from "./props";

/** The columns that are shown where there is no kernel. */
const SAVED = ["run", "variant", "time", "speedup", "interval", "over", "settings"];

interface Order {
  column: string;
  sign: 1 | -1;
}

/** Times compare only within one program, so the whole log is ranked by speedup. */
const bestFirst = (whole: boolean): Order =>
  whole ? { column: "speedup", sign: -1 } : { column: "time", sign: 1 };

/**
 * Empty cells come last. In a ranking, a trial comes after all that was measured afresh, since it
 * may have been lucky; and then comes a row that failed or gave another result.
 */
function sorted(rows: LogRow[], { column, sign }: Order): LogRow[] {
  const isRanking = ["time", "speedup"].includes(column);
  const doubt = ({ cells, isConfirmed }: LogRow) =>
    ["ok", "unconfirmed"].includes(cells.status[0]) ? Number(!isConfirmed) : 2;
  const rank = (row: LogRow) => (row.cells[column][1] === null ? 3 : isRanking ? doubt(row) : 0);
  return rows.toSorted((a, b) => {
    const [x, y] = [a, b].map((row) => row.cells[column][1] ?? 0);
    return rank(a) - rank(b) || sign * (x < y ? -1 : x > y ? 1 : 0);
  });
}

export function ExperimentsView({ live, state }: ViewProps) {
  const rows = state?.results ?? [];
  if (live) {
    return <Experiments live={live} measurements={state?.measurements ?? 0} />;
  }
  return rows.length === 0 ? (
    <Message>The log is read by a running wb.Workbench, and there is none here.</Message>
  ) : (
    <div className="phi-pane">
      <table className="phi-log">
        <thead>
          <tr>
            {SAVED.map((name) => (
              <th key={name}>{name}</th>
            ))}
          </tr>
        </thead>
        <tbody>
          {rows.map(({ id, cells }) => (
            <tr key={id}>
              {SAVED.map((name) => (
                <td key={name}>{cells[name][0]}</td>
              ))}
            </tr>
          ))}
        </tbody>
      </table>
    </div>
  );
}

function Experiments({ live, measurements }: { live: Live; measurements: number }) {
  const [whole, setWhole] = useState(false);
  const [typed, setTyped] = useState("");
  const [order, setOrder] = useState(bestFirst(false));
  const [picked, setPicked] = useState<LogRow[]>([]);
  const [plot, setPlot] = useState("speedups");
  const query = useDeferredValue(typed);
  const { value: log, error } = useAsync(
    useCallback(
      () => (void measurements, live.ask("rows", { whole })),
      [live, whole, measurements],
    ),
  );
  const found = useMemo(() => {
    const words = query.toLowerCase().split(/\s+/);
    return (log?.rows ?? []).filter(({ cells }) => {
      const text = Object.values(cells)
        .map(([shown]) => shown.toLowerCase())
        .join(" ");
      return words.every((word) => text.includes(word));
    });
  }, [log, query]);
  const [rows, more] = usePages(sorted(found, order), 50, "rows");
  const columns = Object.keys(log?.rows[0]?.cells ?? {}).filter(
    (name) => whole || name !== "program",
  );
  const isPicked = (row: LogRow) => picked.some(({ id }) => id === row.id);
  const pick = (row: LogRow) =>
    setPicked(
      isPicked(row) ? picked.filter(({ id }) => id !== row.id) : [...picked.slice(-1), row],
    );

  return (
    <>
      <div className="phi-bar">
        <input
          type="search"
          placeholder="Filter"
          value={typed}
          onChange={(event) => setTyped(event.target.value)}
        />
        <label>
          <input
            type="checkbox"
            checked={whole}
            onChange={() => (setWhole(!whole), setOrder(bestFirst(!whole)))}
          />
          All programs
        </label>
        <span className="phi-hits">
          {counted(found.length, "row")}
          {log && log.total > log.rows.length && `, of the last ${log.rows.length} of ${log.total}`}
        </span>
        {picked.length === 2 ? (
          <button onClick={() => setPicked([])}>Back to the plots</button>
        ) : (
          <select aria-label="Plot" value={plot} onChange={(event) => setPlot(event.target.value)}>
            {log?.plots.map((name) => (
              <option key={name} value={name}>
                {name.replaceAll("_", " ")}
              </option>
            ))}
          </select>
        )}
      </div>
      {(error || log?.problem) && <Problem>{error?.message ?? log?.problem}</Problem>}
      {log?.rows.length === 0 && (
        <Message>Nothing has been measured yet. Press Measure or Tune.</Message>
      )}
      {!!log?.rows.length && (
        <Split isStacked sizes={[42, 58]}>
          <div className="phi-pane">
            <table className="phi-log">
              <thead>
                <tr>
                  <th title="Pick two rows to see how they differ">diff</th>
                  {columns.map((column) => (
                    <th
                      key={column}
                      aria-sort={
                        column !== order.column
                          ? "none"
                          : order.sign > 0
                            ? "ascending"
                            : "descending"
                      }
                    >
                      <button
                        onClick={() =>
                          setOrder({
                            column,
                            sign: column === order.column && order.sign > 0 ? -1 : 1,
                          })
                        }
                      >
                        {column}
                      </button>
                    </th>
                  ))}
                </tr>
              </thead>
              <tbody>
                {rows.map((row) => (
                  <tr key={row.id} title={row.note}>
                    <td>
                      <input
                        type="checkbox"
                        aria-label="Pick"
                        checked={isPicked(row)}
                        onChange={() => pick(row)}
                      />
                      {row.hasConfig && (
                        <button
                          title="Put its config in the controls"
                          onClick={() => live.load(row.id)}
                        >
                          Load
                        </button>
                      )}
                    </td>
                    {columns.map((column) => (
                      <td
                        key={column}
                        className={`phi-cell-${column}`}
                        title={row.note || row.cells[column][0]}
                      >
                        {row.cells[column][0]}
                      </td>
                    ))}
                  </tr>
                ))}
              </tbody>
            </table>
            {more}
          </div>
          <div className="phi-pane">
            {picked.length === 2 ? (
              <Difference live={live} rows={picked} />
            ) : (
              <Plot live={live} name={plot} rows={found} />
            )}
          </div>
        </Split>
      )}
    </>
  );
}

function Plot({ live, name, rows }: { live: Live; name: string; rows: LogRow[] }) {
  const { value, error } = useAsync(
    useCallback(
      () => live.ask("plot", { name, ids: rows.map(({ id }) => id) }),
      [live, name, rows],
    ),
  );
  return error ? <Problem>{error.message}</Problem> : value && <Figure json={value} fills />;
}

function Difference({ live, rows }: { live: Live; rows: LogRow[] }) {
  const { value, error } = useAsync(
    useCallback(() => Promise.all(rows.map(({ id }) => live.ask("texts", { id }))), [live, rows]),
  );
  if (!value) {
    return error ? <Problem>{error.message}</Problem> : <Message>Fetching their code…</Message>;
  }
  const [from, to] = rows.map(({ cells }) => `${cells.variant[0]} (${cells.time[0]})`);
  return (["config", "code"] as const).map((part) => (
    <div key={part} className={`phi-${part}-diff`}>
      <h4>
        The {part}, from {from} to {to}
      </h4>
      {value[0][part] === value[1][part] ? (
        <Message>They are the same.</Message>
      ) : (
        <Diff before={value[0][part]} after={value[1][part]} />
      )}
    </div>
  ));
}
