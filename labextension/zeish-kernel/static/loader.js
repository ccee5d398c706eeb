// JupyterLab loads an extension as a module federation container. This is the smallest one: it keeps the
// application's shared packages for lab.js, and imports the plugin as a plain ES module.
(() => {
  const plugin = new URL("plugin.js", /** @type {HTMLScriptElement} */ (document.currentScript).src).href;
  /** @type {Container} */
  const container = {
    shared: {},
    init(shared) {
      container.shared = shared;
    },
    async get() {
      const module = await import(plugin);
      return () => ({ __esModule: true, default: module.default });
    },
  };
  (window._JUPYTERLAB ??= {})["zeish-kernel"] = container;
})();
