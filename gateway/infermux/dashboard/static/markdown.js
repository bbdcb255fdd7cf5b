// A model's Markdown, as elements. Its output is untrusted, so nothing in it may run or be fetched.

import DOMPurify from "./dompurify.js";
import MarkdownIt from "./markdown-it.js";
import { h } from "./dom.js";

const parser = new MarkdownIt({ html: false, breaks: true });
const { escapeHtml } = parser.utils;
const WEB_ADDRESS = /^(https?:\/\/|mailto:)/i;
parser.validateLink = (url) => WEB_ADDRESS.test(url.trim());
// Fetching an image would tell its server whatever the model had put in the address, so it becomes a link.
parser.renderer.rules.image = (tokens, index) => {
  const url = escapeHtml(tokens[index].attrGet("src"));
  return `<a href="${url}">[Image: ${escapeHtml(tokens[index].content) || url}]</a>`;
};
// The content security policy forbids the `style` attribute, in which a column's alignment comes.
parser.core.ruler.push("alignment", ({ tokens }) => {
  for (const cell of tokens.filter(({ type }) => type === "th_open" || type === "td_open")) {
    cell.attrs = cell.attrs?.map(([, style]) => ["align", style.replace("text-align:", "")]) ?? null;
  }
});

const ALLOWED = {
  ALLOWED_TAGS: "p br hr h1 h2 h3 h4 h5 h6 ul ol li blockquote pre code em strong s a table thead tbody tr th td".split(" "),
  ALLOWED_ATTR: ["href", "start", "align", "class"],
  ADD_URI_SAFE_ATTR: ["start", "align"],
  ALLOWED_URI_REGEXP: WEB_ADDRESS,
  RETURN_DOM_FRAGMENT: true,
};

export function markdown(text) {
  const box = h("div.markdown", DOMPurify.sanitize(parser.render(text), ALLOWED));
  for (const link of box.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer", title: link.href });
  }
  // Whatever scrolls sideways must be reachable by the keyboard.
  for (const wide of box.querySelectorAll("pre, table")) wide.tabIndex = 0;
  for (const block of box.querySelectorAll("pre")) {
    const language = block.firstChild.className.replace("language-", "");
    const copy = h("button.quiet", { type: "button", "data-action": "copy-code", "aria-label": "Copy code" }, "Copy");
    const frame = h("div.code", h("div.code-bar", h("span.muted.clip", language), copy));
    block.replaceWith(frame);
    frame.append(block);
  }
  return box;
}
