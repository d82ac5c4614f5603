// The settings panel, and the request that it describes.

// Outermost first. None of these is a keyword of JSON Schema.
const SCHEMA_WRAPPERS = ["response_format", "json_schema", "schema"];

const numberIn = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
const settingsShown = () => byId("show-settings").getAttribute("aria-expanded") === "true";
const showSettings = (shown) => byId("show-settings").setAttribute("aria-expanded", shown);

function settingsAreValid() {
  if (byId("settings").checkValidity()) return true;
  showSettings(true);
  return byId("settings").reportValidity();
}

function responseFormat() {
  if (!byId("schema").value.trim()) return undefined;
  try {
    const pasted = JSON.parse(byId("schema").value);
    const schema = SCHEMA_WRAPPERS.reduce((outer, name) => outer?.[name] ?? outer, pasted);
    return { type: "json_schema", json_schema: { name: "answer", schema } };
  } catch (error) {
    throw new Error(`The schema is not valid JSON: ${error.message}`);
  }
}

function chosenBudget() {
  if (byId("default-budget").checked) return undefined;
  return byId("unlimited").checked ? -1 : numberIn("budget");
}

function requestFor(messages) {
  const system = byId("system").value.trim();
  const thinking = { reasoning_max_tokens: chosenBudget(), reasoning_max_seconds: numberIn("seconds") };
  return {
    messages: [...(system ? [{ role: "system", content: system }] : []), ...messages],
    max_tokens: numberIn("max-tokens"),
    ...(byId("thinking").disabled ? {} : thinking),
    temperature: numberIn("temperature"),
    response_format: responseFormat(),
  };
}

function showBudget() {
  const budget = chosenBudget();
  const words = { undefined: "default", [-1]: "no limit", 0: "off" };
  byId("budget-shown").value = words[budget] ?? `${budget} tokens`;
  byId("budget").classList.toggle("unused", !(budget >= 0));
}

// The slider and the two boxes each set the budget, so the last one touched wins.
function chooseBudget({ target }) {
  for (const box of [byId("default-budget"), byId("unlimited")]) box.checked &&= box === target;
  showBudget();
}

// A budget chosen for a longer reply would leave a shorter one no room for its answer.
function fitBudget() {
  if (!byId("max-tokens").validity.valid) return;
  const [budget, most] = [byId("budget"), numberIn("max-tokens")];
  if (most < budget.max) budget.value = Math.min(budget.value, most / 2);
  budget.max = most;
  showBudget();
}

async function showModel() {
  try {
    const [model] = (await (await call("v1/models")).json()).data;
    byId("model").textContent = model.id;
    byId("thinking").disabled = model.supports_reasoning === false;
  } catch (error) {
    byId("model").textContent = error.message;
  }
}

function setUpSettings() {
  for (const id of ["budget", "default-budget", "unlimited"]) byId(id).oninput = chooseBudget;
  byId("max-tokens").onchange = fitBudget;
  byId("key").onchange = showModel;
  fitBudget();
  showModel();
}
