/** The widgets that `workbench.ui.models` declares. */

import { DOMWidgetModel, DOMWidgetView } from "@jupyter-widgets/base";
import { UseSignal } from "@jupyterlab/ui-components";
import { ReactNode } from "react";
import { createRoot, Root } from "react-dom/client";
import { Copy } from "../parts/common";
import { Figure } from "../parts/Figure";
import { Viewer } from "../views/Viewer";
import { ViewsModel, workbenches } from "./model";

abstract class ReactView extends DOMWidgetView {
  private root?: Root;

  abstract content(): ReactNode;

  render(): void {
    this.root = createRoot(this.el);
    this.update();
  }

  update(): void {
    this.root?.render(this.content());
  }

  remove(): unknown {
    this.root?.unmount();
    return super.remove();
  }
}

class ViewsView extends ReactView {
  content() {
    const model = this.model as ViewsModel;
    return (
      <div className="phi-trace" onPointerDown={() => model.touch()}>
        <UseSignal signal={workbenches.changed}>
          {() => <Viewer trace={model.trace} live={model} status={model.status} />}
        </UseSignal>
      </div>
    );
  }
}

class FigureView extends ReactView {
  content() {
    return this.model.get("figure") && <Figure json={this.model.get("figure")} />;
  }
}

class CopyView extends ReactView {
  content() {
    return <Copy text={this.model.get("text")}>{this.model.get("description")}</Copy>;
  }
}

export const WIDGETS = {
  name: "phi-workbench",
  version: "1.0.0",
  exports: {
    ViewsModel,
    ViewsView,
    FigureModel: DOMWidgetModel,
    FigureView,
    CopyModel: DOMWidgetModel,
    CopyView,
  },
};
