/** Small parts that every view uses. */

import copy from "copy-to-clipboard";
import { Component, ReactNode, useEffect, useState } from "react";

export const classes = (...names: (string | false | undefined)[]) =>
  names.filter(Boolean).join(" ");

/** The outcome of `load`. The last one stays until the next has come. */
export function useAsync<T>(load: () => Promise<T>): { value?: T; error?: Error } {
  const [outcome, setOutcome] = useState<{ value?: T; error?: Error }>({});
  useEffect(() => {
    let isWanted = true;
    load().then(
      (value) => isWanted && setOutcome({ value }),
      (error) => isWanted && setOutcome({ error }),
    );
    return () => void (isWanted = false);
  }, [load]);
  return outcome;
}

/** The first of many items, and a button that says how many more there are. */
export function usePages<T>(items: T[], size: number, noun: string, least = 0): [T[], ReactNode] {
  const [pages, setPages] = useState(1);
  const count = Math.max(pages, Math.ceil(least / size)) * size;
  const more = items.length > count && (
    <button className="phi-more" onClick={() => setPages(count / size + 1)}>
      Showing {count.toLocaleString("en")} of {items.length.toLocaleString("en")} {noun}. Show more
    </button>
  );
  return [items.slice(0, count), more];
}

export function Message({ children }: { children: ReactNode }) {
  return <p className="phi-message">{children}</p>;
}

export function Problem({ children }: { children: ReactNode }) {
  return (
    <p className="phi-message phi-problem" role="alert">
      {children}
    </p>
  );
}

export function Copy({ text, children }: { text: string; children: ReactNode }) {
  const [copied, setCopied] = useState<string | null>(null);
  return (
    <button title={text} onClick={() => (void copy(text), setCopied(text))}>
      {children}
      {copied === text && " ✓"}
    </button>
  );
}

/** A trace can be well formed and still make no sense, such as by naming a row that is not there. */
export class Guard extends Component<{ of: unknown; children: ReactNode }, { error?: Error }> {
  state: { error?: Error } = {};

  static getDerivedStateFromError(error: Error) {
    return { error };
  }

  componentDidUpdate(before: { of: unknown }) {
    if (before.of !== this.props.of && this.state.error) {
      this.setState({ error: undefined });
    }
  }

  render() {
    const { error } = this.state;
    return error ? <Problem>This cannot be shown: {error.message}</Problem> : this.props.children;
  }
}
