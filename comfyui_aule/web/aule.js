// Shows the text of the report and compare nodes on the canvas.
import { app } from "../../scripts/app.js";

const PLACEHOLDERS = {
  AuleAttentionReport: "Run the workflow to see which back ends ran.",
  AuleAttentionCompare: "Run the workflow to compare the back ends.",
};

app.registerExtension({
  name: "aule.text",
  nodeCreated(node) {
    const placeholder = PLACEHOLDERS[node.comfyClass];
    if (!placeholder) return;

    const view = document.createElement("textarea");
    Object.assign(view, { className: "comfy-multiline-input aule-text", readOnly: true, placeholder });
    Object.assign(view.style, { fontFamily: "monospace", fontSize: "12px" });
    // Never saved: a report from an earlier run would pass for proof of this one.
    const widget = node.addDOMWidget("text", "aule-text", view, { serialize: false, getMinHeight: () => 120 });
    widget.serialize = false;
    node.setSize([Math.max(node.size[0], 620), Math.max(node.size[1], 220)]);

    const onExecuted = node.onExecuted;
    node.onExecuted = function (output) {
      onExecuted?.apply(this, arguments);
      view.value = (output?.text ?? []).join("\n");
      view.style.color = view.value.includes("WARNING") ? "#f29d38" : "";
    };
  },
});
