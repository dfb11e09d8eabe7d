/** In the extension, the large libraries come from JupyterLab's server. */

import { libraries } from "../libraries";

libraries.plotly = () => import("plotly.js-dist-min").then((module) => module.default);
libraries.viz = () => import("@viz-js/viz");
