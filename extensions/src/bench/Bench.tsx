/** The whole widget: a toolbar, and the views beside the controls. */

import { useState } from "react";
import { createRoot } from "react-dom/client";
import { Live, useLive } from "../live";
import { OWN_KEYS } from "../parts/shortcuts";
import { Split, useWidth } from "../parts/Split";
import { Viewer } from "../views/Viewer";
import { Controls } from "./Controls";
import { Toolbar } from "./Toolbar";

const NARROW = 680;

function Bench({ live }: { live: Live }) {
  const state = useLive(live);
  const [frame, width] = useWidth();
  // The controls stay hidden until a loop's are asked for again.
  const [hidden, hide] = useState<{ after?: object } | null>(null);
  const hasControls = !hidden || hidden.after !== state.revealed;
  const toggle = () => hide(hasControls ? { after: state.revealed } : null);
  return (
    <div ref={frame} className="phi-workbench" {...OWN_KEYS}>
      <Toolbar live={live} state={state} hasControls={hasControls} onControls={toggle} />
      <Split isStacked={width < NARROW} sizes={[71, 29]}>
        <Viewer trace={state.trace} live={live} state={state} />
        {hasControls && <Controls live={live} state={state} />}
      </Split>
    </div>
  );
}

/** It returns what takes the widget off the page again. */
export function mount(live: Live, element: HTMLElement): () => void {
  const root = createRoot(element);
  root.render(<Bench live={live} />);
  return () => root.unmount();
}
