/** A line of code, in the colours of its syntax. */

import { Prism } from "prism-react-renderer";
import { memo, ReactNode } from "react";

/** For the workbench's IR, StableHLO and HLO alike. */
const LOW_LEVEL = {
  string: /"[^"]*"/,
  type: /\b(?:tensor<[^>]*>|(?:[fiusc]|bf)\d+\b(?:\[[\d,]*\])?|(?:bool|pred)\b(?:\[[\d,]*\])?)/,
  name: /[%@][\w.#-]+/,
  keyword: /\b(?:func|return|if|else|case|while|ROOT|ENTRY|module)\b|φL?'?/,
  function: {
    pattern: /(= |^\s*)stablehlo\.\w+|(= )[a-z_]\w*(?= )|[\w-]+(?=\()/,
    lookbehind: true,
  },
  number: /(?<![\w.-])-?\d+\.?\d*(?:e[-+]?\d+)?(?!\w)/,
};

function drawn(tokens: ReturnType<typeof Prism.tokenize>): ReactNode[] {
  return tokens.map((token, k) =>
    typeof token === "string" ? (
      token
    ) : (
      <span key={k} className={`phi-token-${token.type}`}>
        {drawn([token.content].flat())}
      </span>
    ),
  );
}

export const Coloured = memo(function Coloured(props: { text: string; isLowLevel?: boolean }) {
  return drawn(Prism.tokenize(props.text, props.isLowLevel ? LOW_LEVEL : Prism.languages.python));
});
