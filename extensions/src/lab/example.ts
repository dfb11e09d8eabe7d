/** A new notebook with a gallery program in a workbench. */

import { JupyterFrontEnd } from "@jupyterlab/application";
import { NotebookActions, NotebookPanel } from "@jupyterlab/notebook";

const CODE = `import jax
import workbench as wb
from workbench.gallery import EXAMPLES

jax.config.update("jax_enable_x64", True)
bgd, args = EXAMPLES["bgd"].at("2000")  # Gradient descent, differentiated by its learning rate.
wb.Workbench(bgd, *args)`;

export async function openExample(app: JupyterFrontEnd, cwd?: string): Promise<NotebookPanel> {
  const { kernelspecs } = app.serviceManager;
  await kernelspecs.ready;
  const kernelName = kernelspecs.specs?.default;
  const panel: NotebookPanel = await app.commands.execute("notebook:create-new", {
    cwd,
    kernelName,
  });
  await Promise.all([panel.context.ready, panel.sessionContext.ready]);
  panel.content.widgets[0].model.sharedModel.setSource(CODE);
  void NotebookActions.run(panel.content, panel.sessionContext);
  return panel;
}
