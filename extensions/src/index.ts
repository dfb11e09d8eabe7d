/** The plugins: the widgets' views, and the commands, panels and launcher card. */

import { ILayoutRestorer, JupyterFrontEndPlugin } from "@jupyterlab/application";
import { ICommandPalette, MainAreaWidget, WidgetTracker } from "@jupyterlab/apputils";
import { ILauncher } from "@jupyterlab/launcher";
import { INotebookTracker } from "@jupyterlab/notebook";
import { ICON } from "./icon";
import { openExample } from "./lab/example";
import { offerViews } from "./lab/host";
import { Panel, workbenchOf } from "./lab/panels";
import { VIEW_NAMES, ViewName } from "./views/Viewer";

const CATEGORY = "Workbench";
const [EXAMPLE, PANEL] = ["phi-workbench:example", "phi-workbench:panel"];
const ACTIONS = {
  measure: "Measure the Config",
  tune: "Tune",
  stop: "Stop Tuning",
  undo: "Undo the Last Decision",
  reset: "Reset All Decisions",
};

const widgets: JupyterFrontEndPlugin<void> = {
  id: "phi-workbench:widgets",
  description: "Draws the views of wb.Workbench.",
  autoStart: true,
  activate: offerViews,
};

const commands: JupyterFrontEndPlugin<void> = {
  id: "phi-workbench:commands",
  description: "Adds the workbench's commands, panels and launcher card.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ICommandPalette, ILauncher, ILayoutRestorer],
  activate(
    app,
    notebooks: INotebookTracker,
    palette: ICommandPalette | null,
    launcher: ILauncher | null,
    restorer: ILayoutRestorer | null,
  ) {
    app.commands.addCommand(EXAMPLE, {
      label: ({ isPalette }) => (isPalette ? "Open a Workbench Example" : "Workbench"),
      caption: "Open a notebook with a gallery program in a workbench",
      icon: ({ isPalette }) => (isPalette ? undefined : ICON),
      execute: ({ cwd }) => openExample(app, cwd as string | undefined),
    });
    launcher?.add({ command: EXAMPLE, category: "Notebook", rank: 10 });
    palette?.addItem({ command: EXAMPLE, category: CATEGORY, args: { isPalette: true } });

    const panels = new WidgetTracker<MainAreaWidget<Panel>>({ namespace: "phi-workbench" });
    app.commands.addCommand(PANEL, {
      label: ({ view }) => `Show the ${view} Panel`,
      execute: async ({ view }) => {
        let panel = panels.find(({ content }) => content.view === view);
        if (!panel && VIEW_NAMES.includes(view as ViewName)) {
          panel = new MainAreaWidget({ content: new Panel(view as ViewName, notebooks) });
          panel.id = `phi-workbench-${view}`;
          Object.assign(panel.title, { label: view, icon: ICON, closable: true });
          const ref = panels.currentWidget?.id;
          app.shell.add(panel, "main", ref ? { ref } : { mode: "split-right" });
          await panels.add(panel);
        }
        app.shell.activateById(panel?.id ?? "");
      },
    });
    VIEW_NAMES.forEach((view) =>
      palette?.addItem({ command: PANEL, category: CATEGORY, args: { view } }),
    );
    void restorer?.restore(panels, {
      command: PANEL,
      args: ({ content }) => ({ view: content.view }),
      name: ({ content }) => content.view,
    });

    for (const [action, label] of Object.entries(ACTIONS)) {
      const [command, current] = [
        `phi-workbench:${action}`,
        () => workbenchOf(notebooks.currentWidget)?.live,
      ];
      app.commands.addCommand(command, {
        label,
        isEnabled: () => current()?.state.hasEnded === false,
        execute: () => current()?.command(action),
      });
      palette?.addItem({ command, category: CATEGORY });
    }
  },
};

export default [widgets, commands];
