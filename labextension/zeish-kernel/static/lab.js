// The application's own packages, by the names that a bundler would resolve.

/**
 * @param {string} name
 * @returns {Promise<any>}
 */
async function shared(name) {
  // The application has loaded its copy before any extension's module runs. Others may offer one too.
  const versions = Object.values(window._JUPYTERLAB["zeish-kernel"].shared[name]);
  return (await (versions.find((version) => version.loaded) ?? versions[0]).get())();
}

/** @type {typeof import("@jupyterlab/application")} */
export const { ILayoutRestorer } = await shared("@jupyterlab/application");
/** @type {typeof import("@jupyterlab/apputils")} */
export const { Dialog, ICommandPalette, InputDialog, Notification, showDialog } =
  await shared("@jupyterlab/apputils");
/** @type {typeof import("@jupyterlab/codemirror")} */
export const { IEditorLanguageRegistry } = await shared("@jupyterlab/codemirror");
/** @type {typeof import("@jupyterlab/notebook")} */
export const { INotebookTracker, NotebookActions } = await shared("@jupyterlab/notebook");
/** @type {typeof import("@jupyterlab/outputarea")} */
export const { OutputArea, OutputAreaModel } = await shared("@jupyterlab/outputarea");
/** @type {typeof import("@jupyterlab/services")} */
export const { KernelMessage } = await shared("@jupyterlab/services");
/** @type {typeof import("@jupyterlab/statusbar")} */
export const { IStatusBar } = await shared("@jupyterlab/statusbar");
/** @type {typeof import("@jupyterlab/ui-components")} */
export const { CommandToolbarButton, LabIcon, Toolbar } = await shared("@jupyterlab/ui-components");
/** @type {typeof import("@lumino/signaling")} */
export const { Signal } = await shared("@lumino/signaling");
/** @type {typeof import("@lumino/widgets")} */
export const { Panel, SplitPanel, Widget } = await shared("@lumino/widgets");
