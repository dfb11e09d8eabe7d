/** The two large libraries. They are loaded when they are first needed, as the host sees fit. */

export const libraries = {} as {
  plotly(): Promise<Pick<typeof import("plotly.js-dist-min"), "react" | "purge">>;
  viz(): Promise<typeof import("@viz-js/viz")>;
};
