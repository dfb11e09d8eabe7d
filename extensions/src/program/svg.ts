/** Saving a graph as a file that needs none of JupyterLab's styles. */

import { Box } from "./layout";

const STYLES = [
  "fill",
  "stroke",
  "stroke-width",
  "stroke-dasharray",
  "font-family",
  "font-size",
  "font-weight",
  "text-anchor",
];
const MARGIN = 8;

export function saveSvg(svg: SVGSVGElement, box: Box, name: string): void {
  const copy = svg.cloneNode(true) as SVGSVGElement;
  const originals = svg.querySelectorAll("rect, text, path");
  copy.querySelectorAll("rect, text, path").forEach((element, k) => {
    const style = getComputedStyle(originals[k]);
    for (const property of STYLES) {
      element.setAttribute(property, inRgb(style.getPropertyValue(property)));
    }
  });
  const [width, height] = [box.width + 2 * MARGIN, box.height + 2 * MARGIN];
  copy.querySelector(".phi-scene")?.removeAttribute("transform");
  copy.setAttribute("viewBox", `${box.x - MARGIN} ${box.y - MARGIN} ${width} ${height}`);
  copy.setAttribute("width", `${width}`);
  copy.setAttribute("height", `${height}`);
  copy.style.background = getComputedStyle(svg).backgroundColor;

  const link = document.createElement("a");
  const text = new XMLSerializer().serializeToString(copy);
  link.href = URL.createObjectURL(new Blob([text], { type: "image/svg+xml" }));
  link.download = `${name}.svg`;
  link.click();
  URL.revokeObjectURL(link.href);
}

/** A mixed colour is computed as `color(srgb ...)`, which drawing programs do not read. */
function inRgb(value: string): string {
  const channels = /^color\(srgb (\S+) (\S+) ([^\s)]+)/.exec(value)?.slice(1);
  return channels ? `rgb(${channels.map((x) => Math.round(255 * Number(x)))})` : value;
}
