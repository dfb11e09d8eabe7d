import { LabIcon } from "@jupyterlab/ui-components";

export const ICON = new LabIcon({
  name: "phi-workbench:phi",
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" width="16">
    <g fill="none" stroke="#1d8ad0" stroke-width="2.2" stroke-linecap="round">
      <ellipse cx="12" cy="12" rx="7.5" ry="5.5"/><path d="M13.5 2.5l-3 19"/>
    </g></svg>`,
});
