// The entry point of the TensorBoard tab. All TensorBoard-specific code is here: following its theme and reloads.
import { Dashboard } from "./dashboard.js";
import { loadShell, serverSource } from "./server.js";

export async function render() {
  const host = hostBody();
  const theme = () => (host?.classList.contains("dark-mode") ? "dark" : "light");
  document.documentElement.dataset.theme = theme();
  document.body.innerHTML = await loadShell();
  const dashboard = new Dashboard(document.body, serverSource, theme());
  // TensorBoard sends no message when its theme changes, but this frame is same-origin and can observe its parent.
  if (host) new MutationObserver(() => dashboard.setTheme(theme())).observe(host, { attributeFilter: ["class"] });
  dashboard.setTheme(theme());
  onReload(() => dashboard.refresh());
  await dashboard.refresh();
}

function hostBody() {
  return window.frameElement?.ownerDocument.body ?? null;
}

/** Calls back after each of TensorBoard's reloads, by its button or its timer. */
function onReload(callback) {
  const { port1: ours, port2: theirs } = new MessageChannel();
  ours.onmessage = ({ data }) => {
    const { type, id, isReply } = JSON.parse(data);
    if (isReply) return;
    ours.postMessage(JSON.stringify({ type, id, payload: null, error: null, isReply: true }));
    if (type === "experimental.DataReloaded") callback();
  };
  window.parent.postMessage("experimental.bootstrap", window.location.origin, [theirs]);
}
