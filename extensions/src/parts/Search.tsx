/** A field that finds lines, and steps through them. */

import { useState } from "react";

interface Props {
  texts: string[];
  onFound(row: number): void;
}

export function Search({ texts, onFound }: Props) {
  const [{ hits, at }, setFound] = useState<{ hits?: number[]; at: number }>({ at: 0 });
  const show = (hits: number[] | undefined, at: number) => {
    setFound({ hits, at });
    if (hits?.length) {
      onFound(hits[at]);
    }
  };
  const find = (query: string) =>
    texts.flatMap((text, row) => (text.toLowerCase().includes(query) ? [row] : []));
  return (
    <>
      <input
        type="search"
        placeholder="Search"
        title="Enter goes to the next match, and Shift+Enter to the last"
        onChange={({ target }) =>
          show(target.value ? find(target.value.toLowerCase()) : undefined, 0)
        }
        onKeyDown={({ key, shiftKey }) =>
          key === "Enter" &&
          hits?.length &&
          show(hits, (at + (shiftKey ? hits.length - 1 : 1)) % hits.length)
        }
      />
      {hits && (
        <span className="phi-hits">{hits.length ? `${at + 1} of ${hits.length}` : "no match"}</span>
      )}
    </>
  );
}
