// Bundles the widget for hosts that have no extension. The Python package sends these files.

import { build } from "esbuild";

await build({
  entryPoints: ["app", "plotly", "viz"].map((name) => `src/portable/${name}.ts`),
  outdir: "../workbench/ui/built",
  bundle: true,
  minify: true,
  format: "esm",
  // Every browser reads KaTeX's first format of fonts.
  loader: { ".woff2": "dataurl", ".woff": "empty", ".ttf": "empty" },
  // plotly would otherwise register with a host's RequireJS.
  define: { "define.amd": "false" },
  logLevel: "warning",
});
