/** A workbench's two outputs: the live widget while its kernel has it, and else what was saved. */

import { IRenderMime } from "@jupyterlab/rendermime";
import { Widget } from "@lumino/widgets";
import { mount } from "../bench/Bench";
import { Live, State } from "../live";
import { workbenches } from "./host";

export const WORKBENCH_TYPE = "application/vnd.phi-workbench.workbench";
/** The kernel's own update of the output has this long to come. */
const PATIENCE_MS = 1000;

interface Stored {
  uid: string;
  /** Only the second output has these. */
  state?: Record<string, unknown>;
  saves?: number;
}

export class WorkbenchOutput extends Widget implements IRenderMime.IRenderer {
  private model?: IRenderMime.IMimeModel;
  private stored?: Stored;
  private shown?: object;
  private undraw?: () => void;

  constructor() {
    super();
    this.addClass("phi-output");
    workbenches.changed.connect(this.draw, this);
  }

  async renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    [this.model, this.stored] = [model, JSON.parse(String(model.data[WORKBENCH_TYPE]))];
    this.draw();
  }

  dispose(): void {
    const undraw = this.undraw;
    super.dispose();
    undraw?.();
  }

  private draw(): void {
    const { stored } = this;
    const entry = stored && workbenches.get(stored.uid);
    const wanted = entry ?? stored;
    if (!stored || wanted === this.shown) {
      return;
    }
    this.shown = wanted;
    this.undraw?.();
    const element = document.createElement("div");
    const isEmpty = !entry === !stored.state;
    this.node.replaceChildren(...(isEmpty ? [] : [element]));
    if (entry) {
      this.undraw = isEmpty ? this.keepSaving(entry.live) : workbenches.draw(entry, element);
    } else {
      this.undraw = stored.state && mount(Live.saved(stored.state), element);
    }
  }

  /** Once the page has been reloaded, the kernel's updates no longer find this output. */
  private keepSaving(live: Live): () => void {
    let timer: number | undefined;
    const isBehind = ({ saves, hasEnded }: State) => !hasEnded && saves > (this.stored?.saves ?? 0);
    const catchUp = async () =>
      isBehind(live.state) && this.model?.setData({ data: await live.ask("saved", {}) });
    const leave = live.subscribe(() => {
      window.clearTimeout(timer);
      timer = window.setTimeout(catchUp, PATIENCE_MS);
    });
    return () => (leave(), window.clearTimeout(timer));
  }
}
