// The switch in the settings panel, and the text that Aule's nodes show after a run.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const PATCHES = ["AuleAttentionPatch", "AuleVAEPatch", "AuleControlNetPatch"];
const PLACEHOLDERS = {
  AuleAttentionReport: "Run the workflow to see which back ends ran.",
  AuleAttentionCompare: "Run the workflow to compare the back ends.",
  ...Object.fromEntries(PATCHES.map((kind) => [kind, "Run the workflow to see what ran."])),
};
const RUN_EVENTS = ["execution_start", "execution_success", "execution_error", "execution_interrupted", "status"];

// A warning is marked by its border, so that its text keeps the theme's own contrast.
const STYLE = `
  textarea.aule-text { font: 12px monospace; width: 100%; height: 100%; }
  textarea.aule-line { font: 12px sans-serif; }
  textarea.aule-warning { border-left: 4px solid #e08a1e !important; }
`;

const views = new WeakMap();
let latestRequest = 0;

// In a prompt, a node inside a subgraph has an id such as "12:3".
function* nodesById(graph, prefix = "") {
  for (const node of graph.nodes) {
    yield [prefix + node.id, node];
    if (node.subgraph) yield* nodesById(node.subgraph, `${prefix}${node.id}:`);
  }
}

// The server knows which workflow each run came from, so a text never lands in another tab's workflow.
async function refresh() {
  const request = ++latestRequest;
  const graph = app.rootGraph ?? app.graph;
  const response = await api.fetchApi(`/aule/texts?workflow=${encodeURIComponent(graph.id)}`);
  const texts = response.ok ? await response.json() : {};
  if (request !== latestRequest) return texts;
  for (const [id, node] of nodesById(graph)) {
    const view = views.get(node);
    if (!view) continue;
    view.value = texts[id] ?? "";
    view.classList.toggle("aule-warning", view.value.includes("WARNING"));
  }
  return texts;
}

// A workflow with no Aule node has nowhere else to show what the switch did.
async function announceSwitch() {
  const detail = (await refresh()).switch;
  if (detail) app.extensionManager.toast.add({ severity: "info", summary: "Aule", detail, life: 6000 });
}

// Nodes 2.0 does this by itself. The classic canvas needs a flag, and would leave a gap for each folded widget.
function foldAdvancedWidgets(node) {
  for (const widget of node.widgets) widget.advanced = widget.options.advanced;
  const laidOut = node.getLayoutWidgets;
  if (laidOut) node.getLayoutWidgets = () => laidOut.call(node).filter((widget) => node.isWidgetVisible(widget));
}

app.registerExtension({
  name: "aule",
  settings: [
    {
      id: "Aule.EveryWorkflow",
      category: ["Aule", "Attention", "Every workflow"],
      name: "Use Aule for every workflow",
      tooltip: "Runs every model, VAE and ControlNet on Aule, with exact results. An Aule node in a workflow overrides it.",
      type: "boolean",
      defaultValue: false,
    },
    {
      id: "Aule.AsSageAttention",
      category: ["Aule", "Attention", "SageAttention"],
      name: "Run SageAttention choices on Aule (needs a restart)",
      tooltip: "If SageAttention is not installed, nodes and flags that ask for it get Aule's int8 mode.",
      type: "boolean",
      defaultValue: false,
    },
  ],
  setup() {
    document.head.append(Object.assign(document.createElement("style"), { textContent: STYLE }));
    for (const event of RUN_EVENTS) api.addEventListener(event, refresh);
    api.addEventListener("execution_success", announceSwitch);
  },
  afterConfigureGraph() {
    refresh();
  },
  nodeCreated(node) {
    const placeholder = PLACEHOLDERS[node.comfyClass];
    if (!placeholder) return;

    const isLine = PATCHES.includes(node.comfyClass);
    if (isLine) foldAdvancedWidgets(node);
    const className = `comfy-multiline-input aule-text ${isLine ? "aule-line" : ""}`;
    const view = Object.assign(document.createElement("textarea"), { className, readOnly: true, placeholder });
    views.set(node, view);
    // Never saved: in a shared workflow, it would pass for proof of a run on the reader's computer.
    const options = { serialize: false, getMinHeight: () => (isLine ? 56 : 120) };
    node.addDOMWidget("text", "aule-text", view, options).serialize = false;
    node.setSize(isLine ? [Math.max(node.size[0], 320), node.computeSize()[1]] : [720, 360]);
  },
});
