/** The widget for a host that has no extension. `workbench/ui/loader.js` gets it from the kernel. */

import type { AnyModel } from "@anywidget/types";
import { mount } from "../bench/Bench";
import { libraries } from "../libraries";
import { Live } from "../live";
import "../style/index.js";

const loaded = new Map<string, Promise<never>>();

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
    return mount(new Live(model), element);
  },
};
