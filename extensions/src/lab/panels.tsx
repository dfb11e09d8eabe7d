/** Dockable panels, each with one view of the active notebook's workbench. */

import { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import { ReactWidget } from "@jupyterlab/ui-components";
import { useLive } from "../live";
import { Message, Problem } from "../parts/common";
import { Viewer, ViewName } from "../views/Viewer";
import { Entry, workbenches } from "./host";

/** A notebook whose kernel is shut down has no kernel to find its workbench by. */
const lastSeen = new WeakMap<NotebookPanel, Entry>();

export function workbenchOf(notebook: NotebookPanel | null): Entry | undefined {
  const entry = workbenches.of(notebook?.sessionContext.session?.kernel?.id).at(-1);
  if (notebook && entry) {
    lastSeen.set(notebook, entry);
  }
  const last = notebook ? lastSeen.get(notebook) : undefined;
  return entry ?? (last?.live.state.hasEnded ? last : undefined);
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
    const entry = workbenchOf(notebook);
    return notebook && entry ? (
      <Following key={entry.id} entry={entry} view={this.view} />
    ) : (
      <Message>
        This panel follows a notebook’s workbench. Run <code>wb.Workbench(f, *args)</code> in{" "}
        {notebook ? notebook.title.label : "a notebook"}.
      </Message>
    );
  }
}

function Following({ entry, view }: { entry: Entry; view: ViewName }) {
  const state = useLive(entry.live);
  const isGone = entry.wasShown && !entry.outputs && !state.hasEnded && !state.outdated;
  return (
    <Viewer trace={state.trace} live={entry.live} state={state} only={view}>
      {isGone && <Problem>This is stale: its workbench is no longer in the notebook.</Problem>}
    </Viewer>
  );
}
