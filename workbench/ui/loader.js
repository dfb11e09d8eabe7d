// Finds the workbench's views: in JupyterLab's extension, or else by asking the kernel for them.
// They are too large to send with each widget.

// A notebook that stores its widgets stores this file too, so the name must not change.
const HOST = Symbol.for("phi-workbench views 2");

function asset(model, name) {
  return new Promise((resolve, reject) => {
    const received = (message, buffers) => {
      if (message.asset === name) {
        model.off("msg:custom", received);
        const error = message.error && new Error(message.error);
        return error ? reject(error) : resolve(new TextDecoder().decode(buffers[0]));
      }
    };
    model.on("msg:custom", received);
    model.send({ asset: name });
  });
}

async function fetched(model) {
  const script = async (name) => {
    const text = await asset(model, name);
    const address = URL.createObjectURL(new Blob([text], { type: "text/javascript" }));
    return import(address).finally(() => URL.revokeObjectURL(address));
  };
  const [app, style] = await Promise.all([script("app.js"), asset(model, "app.css")]);
  document.head.append(Object.assign(document.createElement("style"), { textContent: style }));
  return (globalThis[HOST] ??= app.default);
}

export default {
  initialize: ({ model }) => globalThis[HOST]?.initialize?.(model),
  async render({ model, el }) {
    el.textContent = "Loading the workbench from the kernel…";
    try {
      const host = globalThis[HOST] ?? (await fetched(model));
      return host.render(model, el, (name) => asset(model, name));
    } catch (error) {
      el.textContent = `The workbench cannot be shown: ${error.message}`;
    }
  },
};
