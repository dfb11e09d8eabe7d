/** The notation of the formulas. Each is found by its spelling as text. */

export interface Notation {
  found: RegExp;
  latex: string;
  meaning: string;
}

const tex = String.raw;
const call = (name: string, args: string, meaning: string): Notation => ({
  found: new RegExp(`\\b${name}\\(`),
  latex: tex`\operatorname{${name.replaceAll("_", "\\_")}}(${args})`,
  meaning,
});

export const NOTATION: Notation[] = [
  {
    found: /\btimes[:,]|\bwhile \w+:/,
    latex: tex`\mathfrak{L}^{n}\; x = \ldots`,
    meaning: "a loop that sets x in each of n iterations. The iteration’s number is i",
  },
  {
    found: /φL\(/,
    latex: tex`\phi_L(p, x)`,
    meaning:
      "x at the start of an iteration: p in the first, and then what the last iteration left",
  },
  {
    found: /φL'/,
    latex: tex`\phi_{L'}(p, x)`,
    meaning: "x when the loop ends; p if it has no iterations",
  },
  { found: /φ[[(\d]/, latex: tex`\phi_{c}(a, b)`, meaning: "a where c holds, and b elsewhere" },
  {
    found: /step\^/,
    latex: tex`\mathrm{step}^{[n]}(p)`,
    meaning: "the loop’s body, applied n times to the start p",
  },
  {
    found: /\bd_\w/,
    latex: tex`\mathrm{d}x`,
    meaning: "the change in x for a small change in the differentiated arguments",
  },
  { found: /∂/, latex: tex`\partial_{x}(y)`, meaning: "the slope of y in x" },
  {
    found: /Σ\[j\]/,
    latex: tex`\textstyle\sum_{j}(x)`,
    meaning: "the sum of all the elements of x",
  },
  { found: / @ /, latex: tex`a \mathbin{@} b`, meaning: "the matrix product, as in NumPy" },
  call("gate", "c, x", "x, with a derivative only where c holds"),
  call("stop_gradient", "x", "x, with no derivative"),
  call("window", "x, k", "the part of x that starts at index k"),
  call("update", "x, y, k", "x, with y written into it from index k"),
  call("amax", "x", "the largest element of x"),
  call("sigmoid", "x", "1 / (1 + exp(−x))"),
  call("sigmoid_slope", "x", "the derivative of sigmoid"),
  call("softplus", "x", "log(1 + exp(x))"),
  call("expm1", "x", "exp(x) − 1"),
  call("log1p", "x", "log(1 + x)"),
  call("rem", "a, b", "the remainder of a / b"),
  call("rsqrt", "x", "1 / √x"),
  call("iota", "\\ldots", "the numbers 0, 1, 2 and so on"),
];
