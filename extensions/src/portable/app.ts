/** The widget for a host that has no extension. `workbench/ui/loader.js` gets it from the kernel. */

import type { AnyModel } from "@anywidget/types";
import { mount } from "../bench/Bench";
import { libraries } from "../libraries";
import { Live } from "../live";
import "../style/index.js";

const loaded = new Map<string, Promise<never>>();

const POLL_MS = 300;

/** Some hosts drop what the kernel's threads send. So while it works, it is asked to repeat that. */
function poll(model: AnyModel, live: Live): () => void {
  let [isAsking, isWanted, isClosed] = [false, false, false];
  const ask = () => {
    isWanted = isAsking;
    if (!isAsking && !isClosed) {
      isAsking = true;
      setTimeout(() => model.send({ poll: true }), POLL_MS);
    }
  };
  model.on("msg:custom", ({ is_busy }: { is_busy?: boolean }) => {
    isAsking &&= is_busy === undefined;
    return is_busy !== undefined && (is_busy || isWanted) && ask();
  });
  live.afterSending = ask;
  ["running", "is_stale", "findings"].forEach((key) => model.on(`change:${key}`, ask));
  ask();
  return () => void (isClosed = true);
}

export default {
  render(model: AnyModel, element: HTMLElement, asset: (name: string) => Promise<string>) {
    const script = async (name: string) => {
      if (!loaded.has(name)) {
        const address = URL.createObjectURL(
          new Blob([await asset(name)], { type: "text/javascript" }),
        );
        loaded.set(name, loaded.get(name) ?? (import(address) as Promise<never>));
      }
      return loaded.get(name) as Promise<never>;
    };
    libraries.plotly = async () => (await script("plotly.js"))["default"];
    libraries.viz = () => script("viz.js");
    // The output below this one has the same views, for when there is no kernel.
    const hiding = document.createElement("style");
    hiding.textContent = `.phi-saved-${model.get("uid")} { display: none; }`;
    document.head.append(hiding);
    const live = new Live(model);
    const ends = [mount(live, element), poll(model, live), () => hiding.remove()];
    return () => ends.forEach((end) => end());
  },
};
