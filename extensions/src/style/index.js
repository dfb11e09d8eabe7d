import "katex/dist/katex.min.css";
import "./viewer.css";
import "./program.css";
import "./views.css";
import "./controls.css";
