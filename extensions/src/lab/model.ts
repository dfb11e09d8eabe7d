/** The page's side of a `wb.Workbench`: its trace, and the way to ask things of its kernel. */

import { DOMWidgetModel, IBackboneModelOptions } from "@jupyter-widgets/base";
import { Kernel } from "@jupyterlab/services";
import { UUID } from "@lumino/coreutils";
import { Signal } from "@lumino/signaling";
import { Live, Questions, Status } from "../live";
import { Changes, parseTrace, Trace } from "../trace";

/** Every workbench of this page. `changed` says when one comes, goes or is used. */
class Workbenches {
  readonly all = new Set<ViewsModel>();
  readonly changed = new Signal<this, void>(this);

  /** The one that was used last. One that is running comes before one from before a restart. */
  of(kernel?: string): ViewsModel | undefined {
    const rank = (model: ViewsModel) =>
      model.status.hasEnded ? -1 / model.get("used_at") : model.get("used_at");
    const own = [...this.all].filter((model) => kernel && model.kernel?.id === kernel);
    return own.toSorted((a, b) => rank(a) - rank(b)).at(-1);
  }
}

export const workbenches = new Workbenches();

interface Reply {
  token: string;
  answer?: never;
  error?: string;
}

const ENDED: Kernel.Status[] = ["restarting", "autorestarting", "terminating", "dead"];

export class ViewsModel extends DOMWidgetModel implements Live {
  // Backbone calls `initialize` from its constructor, so these cannot have initial values here.
  kernel?: Kernel.IKernelConnection;
  trace!: Trace | Error | null;
  status!: Status;
  private waiting!: Map<string, (reply: Reply) => void>;

  initialize(attributes: Record<string, unknown>, options: IBackboneModelOptions): void {
    super.initialize(attributes, options);
    this.kernel =
      (this.widget_manager as { kernel?: Kernel.IKernelConnection }).kernel ?? undefined;
    this.waiting = new Map();
    this.readTrace();
    // A model with no comm was saved in the notebook, by a kernel that has gone.
    this.refresh(!options.comm);
    this.on("change:trace", this.readTrace, this);
    this.on("change", () => this.refresh(this.status.hasEnded));
    this.on("msg:custom", (reply: Reply) => this.waiting.get(reply.token)?.(reply));
    this.on("destroy", () => (workbenches.all.delete(this), workbenches.changed.emit()));
    this.kernel?.statusChanged.connect((_, status) => ENDED.includes(status) && this.refresh(true));
    this.kernel?.disposed.connect(() => this.refresh(true));
    workbenches.all.add(this);
    workbenches.changed.emit();
  }

  /** Make it the workbench that the panels follow. */
  touch(): void {
    const latest = workbenches.of(this.kernel?.id);
    if (latest && latest !== this && !this.status.hasEnded) {
      this.set("used_at", latest.get("used_at") + 0.001);
      this.save_changes();
    }
  }

  command(command: string): void {
    this.send({ command });
  }

  decide(changes: Changes): void {
    this.send({ decide: changes });
  }

  load(id: string): void {
    this.send({ load: id });
  }

  ask<K extends keyof Questions>(about: K, question: Questions[K][0]): Promise<Questions[K][1]> {
    // Another tab may have the same workbench open, and gets the answer too.
    const token = UUID.uuid4();
    return new Promise((resolve, reject) => {
      this.waiting.set(token, ({ answer, error }) => {
        this.waiting.delete(token);
        return answer === undefined ? reject(new Error(error)) : resolve(answer);
      });
      this.send({ token, question: { about, ...question } });
    });
  }

  private readTrace(): void {
    this.trace = this.get("trace") ? parseTrace(this.get("trace")) : null;
  }

  private refresh(hasEnded: boolean): void {
    this.status = {
      isStale: this.get("is_stale"),
      isPartial: this.get("is_partial"),
      measurements: this.get("measurements"),
      hasEnded,
    };
    workbenches.changed.emit();
  }
}
