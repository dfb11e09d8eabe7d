/** Dockable panels, each with one view of the active notebook's workbench. */

import { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { ReactWidget } from "@jupyterlab/ui-components";
import { Message } from "../parts/common";
import { Viewer, ViewName } from "../views/Viewer";
import { ViewsModel, workbenches } from "./model";

/** A notebook whose kernel is shut down has no kernel to find its workbench by. */
const lastSeen = new WeakMap<NotebookPanel, ViewsModel>();

export function workbenchOf(notebook: NotebookPanel | null): ViewsModel | undefined {
  const model = workbenches.of(notebook?.sessionContext.session?.kernel?.id);
  if (notebook && model) {
    lastSeen.set(notebook, model);
  }
  const last = notebook ? lastSeen.get(notebook) : undefined;
  return model ?? (last?.status.hasEnded ? last : undefined);
}

export class Panel extends ReactWidget {
  constructor(
    readonly view: ViewName,
    private readonly notebooks: INotebookTracker,
  ) {
    super();
    this.addClass("phi-panel");
    // A widget that is disposed is disconnected from the signals that have it as their `this`.
    notebooks.currentChanged.connect(this.update, this);
    workbenches.changed.connect(this.update, this);
  }

  render() {
    const notebook = this.notebooks.currentWidget;
    const model = workbenchOf(notebook);
    if (!notebook || !model) {
      return (
        <Message>
          This panel follows a notebook’s workbench. Run <code>wb.Workbench(f, *args)</code> in{" "}
          {notebook ? notebook.title.label : "a notebook"}.
        </Message>
      );
    }
    return (
      <Viewer
        key={model.model_id}
        trace={model.trace}
        live={model}
        status={model.status}
        only={this.view}
      />
    );
  }
}
