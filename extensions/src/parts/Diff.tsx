/** Two texts as one listing, with what is the same folded away. */

import { diffArrays } from "diff";
import { useMemo, useState } from "react";
import { counted } from "../trace";
import { Coloured } from "./Coloured";
import { Message, usePages } from "./common";

const CONTEXT = 3;
const MILLISECONDS = 400;

interface Row {
  sign: "+" | "−" | " ";
  text: string;
  /** How many rows that are the same in both it stands for. */
  folded?: number;
}

function rowsOf(before: string[], after: string[], isWhole: boolean): Row[] | undefined {
  return diffArrays(before, after, { timeout: MILLISECONDS })?.flatMap((part): Row[] => {
    const sign = part.added ? "+" : part.removed ? "−" : " ";
    const rows = part.value.map((text): Row => ({ sign, text }));
    const folded = rows.length - 2 * CONTEXT;
    return sign !== " " || isWhole || folded < 2
      ? rows
      : [...rows.slice(0, CONTEXT), { sign, text: "", folded }, ...rows.slice(-CONTEXT)];
  });
}

export function Diff({ before, after }: { before: string; after: string }) {
  const [isWhole, setWhole] = useState(false);
  const [rows, isTooDifferent] = useMemo((): [Row[], boolean] => {
    const [old, now] = [before, after].map((text) => (text ? text.trimEnd().split("\n") : []));
    const found = rowsOf(old, now, isWhole);
    return [found ?? now.map((text) => ({ sign: "+", text })), !found];
  }, [before, after, isWhole]);
  const [shown, more] = usePages(rows, 500, "lines");
  return (
    <div className="phi-diff phi-wide">
      {isTooDifferent && (
        <Message>Too much changed to match the lines up. This is the result.</Message>
      )}
      {shown.map(({ sign, text, folded }, k) =>
        folded ? (
          <button key={k} className="phi-more" onClick={() => setWhole(true)}>
            {counted(folded, "unchanged line")}
          </button>
        ) : (
          <div
            key={k}
            className={`phi-line ${{ "+": "phi-added", "−": "phi-removed", " ": "" }[sign]}`}
          >
            {sign} <Coloured text={text} isLowLevel />
          </div>
        ),
      )}
      {more}
    </div>
  );
}
