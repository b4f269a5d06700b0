// Starts the dashboard outside TensorBoard, where the page has to manage its own theme.
import { Dashboard } from "./dashboard.js";
import { recall, remember } from "./dom.js";

export function standAlone(source) {
  const system = matchMedia("(prefers-color-scheme: dark)");
  let picked = recall("theme");
  const theme = () => picked ?? (system.matches ? "dark" : "light");
  const dashboard = new Dashboard(document.body, source, theme());
  system.onchange = () => dashboard.setTheme(theme());
  const button = document.querySelector(".theme");
  button.hidden = false;
  button.onclick = () => dashboard.setTheme((picked = remember("theme", theme() === "dark" ? "light" : "dark")));
  return dashboard;
}
