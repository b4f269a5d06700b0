// A chart's sliders and menus, by the `kind` that the server sends. `choose(null)` restores the chart's default.
import { fillSelect, fromTemplate } from "./dom.js";

function stepControl(choose) {
  const root = fromTemplate("step-control");
  const [slider, box] = root.querySelectorAll("input");
  const latest = root.querySelector("button");
  let stops = [];
  let shown = null;
  let typed = false;
  slider.oninput = () => (box.value = stops[slider.value]);
  slider.onchange = () => choose(stops[slider.value]);
  box.onchange = () => {
    if (box.value === "") return choose(null);
    // The box's arrows add or subtract 1, which would snap back to the same step. Go to the next measured step.
    if (!typed) return choose(stops[stops.indexOf(shown) + Math.sign(box.valueAsNumber - shown)] ?? shown);
    choose(Math.round(Math.min(Math.max(box.valueAsNumber, 0), stops.at(-1))));
  };
  box.oninput = (event) => (typed = /^(insert(?!Replacement)|delete)/.test(event.inputType ?? ""));
  latest.onclick = () => choose(null);
  return {
    root,
    update({ label, value, options }, chosen) {
      slider.ariaLabel = box.ariaLabel = label;
      latest.ariaPressed = String(!chosen);
      if (slider.matches(":active")) return; // do not move the slider while the user is dragging it
      [stops, shown] = [options, value];
      slider.max = stops.length - 1;
      slider.value = stops.indexOf(value);
      slider.ariaValueText = box.value = String(value);
      slider.disabled = stops.length < 2;
    },
  };
}

function selectControl(choose) {
  const root = fromTemplate("select-control");
  const select = root.querySelector("select");
  select.onchange = () => choose(select.value || null);
  return { root, update: ({ options, value }) => fillSelect(select, options, value) };
}

const KINDS = { step: stepControl, select: selectControl };

export function createControl({ kind, name, label }, choose) {
  const control = KINDS[kind]((value) => choose(name, value));
  control.root.dataset.control = name;
  control.root.querySelector(".label").textContent = label;
  return control;
}
