/** Panes with a handle between them. */

import { Children, Fragment, ReactNode, useEffect, useState } from "react";
import { Group, Panel, Separator } from "react-resizable-panels";

/** `sizes` are in percent. */
export function Split(props: { isStacked?: boolean; sizes: number[]; children: ReactNode }) {
  return (
    <Group className="phi-split" orientation={props.isStacked ? "vertical" : "horizontal"}>
      {Children.toArray(props.children).map((child, k) => (
        <Fragment key={k}>
          {k > 0 && <Separator className="phi-handle" aria-label="Resize" />}
          <Panel className="phi-part" defaultSize={`${props.sizes[k]}%`} minSize={40}>
            {child}
          </Panel>
        </Fragment>
      ))}
    </Group>
  );
}

/** A ref for an element, and its width. */
export function useWidth(): [(element: HTMLElement | null) => void, number] {
  const [element, setElement] = useState<HTMLElement | null>(null);
  const [width, setWidth] = useState(900);
  useEffect(() => {
    const observer = new ResizeObserver(() => setWidth((last) => element?.clientWidth || last));
    if (element) {
      observer.observe(element);
    }
    return () => observer.disconnect();
  }, [element]);
  return [setElement, width];
}
