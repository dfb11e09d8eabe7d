export { default } from "plotly.js-dist-min";
