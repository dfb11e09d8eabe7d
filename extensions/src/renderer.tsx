/** Shows a trace as the output of `wb.explain`, and as a file. It needs no kernel. */

import { IRenderMime } from "@jupyterlab/rendermime";
import { ReactWidget } from "@jupyterlab/ui-components";
import { ICON } from "./icon";
import "./lab/bundled";
import { WORKBENCH_TYPE, WorkbenchOutput } from "./lab/output";
import { MIME_TYPE, parseTrace, Trace } from "./trace";
import { Viewer } from "./views/Viewer";

class TraceRenderer extends ReactWidget implements IRenderMime.IRenderer {
  private trace: Trace | Error | null = null;

  async renderModel(model: IRenderMime.IMimeModel): Promise<void> {
    this.addClass("phi-trace");
    this.trace = parseTrace(String(model.data[MIME_TYPE]));
    this.update();
  }

  render() {
    return <Viewer trace={this.trace} />;
  }
}

const FILE_TYPE = "phi-workbench-trace";

const extension: IRenderMime.IExtension = {
  id: "phi-workbench:renderer",
  description: "Shows the traces of phi-workbench.",
  // All of a trace is shown as text, so it is safe in a notebook that is not trusted.
  rendererFactory: {
    safe: true,
    mimeTypes: [MIME_TYPE],
    createRenderer: () => new TraceRenderer(),
  },
  rank: 0,
  dataType: "string",
  fileTypes: [
    {
      name: FILE_TYPE,
      displayName: "Trace",
      mimeTypes: [MIME_TYPE],
      extensions: [".phitrace"],
      icon: ICON.name,
    },
  ],
  documentWidgetFactoryOptions: {
    name: "Workbench trace",
    primaryFileType: FILE_TYPE,
    fileTypes: [FILE_TYPE, "json"],
    defaultFor: [FILE_TYPE],
  },
};

const workbench: IRenderMime.IExtension = {
  id: "phi-workbench:output",
  description: "Shows a workbench, or what a saved notebook has of one.",
  rendererFactory: {
    safe: true,
    mimeTypes: [WORKBENCH_TYPE],
    createRenderer: () => new WorkbenchOutput(),
  },
  rank: -1,
  dataType: "string",
};

export default [extension, workbench];
