/** JupyterLab would take the arrow keys and letters in a view for a notebook's shortcuts. */

import { KeyboardEvent } from "react";

const ATTRIBUTE = "data-lm-suppress-shortcuts";

/** Those with Ctrl or Cmd, such as Save, are let through. */
function update({ currentTarget, ctrlKey, metaKey }: KeyboardEvent): void {
  currentTarget.toggleAttribute(ATTRIBUTE, !ctrlKey && !metaKey);
}

export const OWN_KEYS = { [ATTRIBUTE]: "", onKeyDownCapture: update, onKeyUpCapture: update };
