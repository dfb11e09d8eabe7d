/** The workbenches of this page. `workbench/ui/loader.js` hands each of them over. */

import type { AnyModel } from "@anywidget/types";
import { Kernel } from "@jupyterlab/services";
import { Signal } from "@lumino/signaling";
import { mount } from "../bench/Bench";
import { Live } from "../live";
import "./bundled";

const ENDED: Kernel.Status[] = ["restarting", "autorestarting", "terminating", "dead"];

export interface Entry {
  id: string;
  live: Live;
  kernel?: string;
  /** The panels follow the highest: the newest workbench, unless another has been used since. */
  rank: number;
  /** Its outputs on the page; and whether it ever had one. */
  outputs: number;
  wasShown: boolean;
}

interface Manager {
  kernel?: Kernel.IKernelConnection;
  get_model(id: string): Promise<{ comm?: unknown }>;
}

class Workbenches {
  readonly changed = new Signal<this, void>(this);
  private readonly all = new Map<string, Entry>();

  /** One that is running comes after one from before a restart. */
  of(kernel?: string): Entry[] {
    const own = [...this.all.values()].filter((entry) => kernel && entry.kernel === kernel);
    const age = ({ live }: Entry) => Number(!live.state.hasEnded);
    return own.toSorted((a, b) => age(a) - age(b) || a.rank - b.rank);
  }

  get(id: string): Entry | undefined {
    return this.all.get(id);
  }

  follow(entry: Entry): void {
    const latest = this.of(entry.kernel).at(-1);
    if (latest && latest !== entry && !entry.live.state.hasEnded) {
      entry.rank = latest.rank + 1e-6;
      this.changed.emit();
    }
  }

  initialize(model: AnyModel): () => void {
    const [id, live] = [model.get("uid"), new Live(model)];
    const manager = model.widget_manager as unknown as Manager;
    const { kernel } = manager;
    const end = () => (live.update({ hasEnded: true }), this.changed.emit());
    live.interrupt = () => void kernel?.interrupt();
    kernel?.statusChanged.connect((_, status) => ENDED.includes(status) && end());
    kernel?.disposed.connect(end);
    // One with no comm was saved in the notebook, by a kernel that has gone.
    void manager.get_model(id).then(({ comm }) => comm || end());
    const rank = live.state.number;
    this.all.set(id, { id, live, kernel: kernel?.id, rank, outputs: 0, wasShown: false });
    this.changed.emit();
    return () => (this.all.delete(id), this.changed.emit());
  }

  render(model: AnyModel, element: HTMLElement): () => void {
    return this.draw(this.all.get(model.get("uid")) as Entry, element);
  }

  draw(entry: Entry, element: HTMLElement): () => void {
    const count = (change: number) => {
      Object.assign(entry, { outputs: entry.outputs + change, wasShown: true });
      this.changed.emit();
    };
    for (const use of ["pointerdown", "keydown"]) {
      element.addEventListener(use, () => this.follow(entry), { capture: true });
    }
    const unmount = mount(entry.live, element);
    count(1);
    return () => (unmount(), count(-1));
  }
}

export const workbenches = new Workbenches();

export function offerViews(): void {
  Object.assign(globalThis, { [Symbol.for("phi-workbench views 2")]: workbenches });
}
