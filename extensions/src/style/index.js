import "katex/dist/katex.min.css";
import "./viewer.css";
import "./program.css";
import "./views.css";
import "./overview.css";
import "./bench.css";
import "./kernels.css";
