// An image or a recording that the user has chosen.

import { h } from "./dom.js";

export class Attachment {
  static accepts = (file) => /^(image|audio)\//.test(file.type);
  #file;
  #part;

  constructor(file) {
    this.#file = file;
    this.name = file.name;
    this.kind = file.type.split("/")[0];
    // An SVG could hold a script, so the preview is never given a type that opens as a document.
    const type = file.type.includes("xml") ? "application/octet-stream" : file.type;
    this.url = URL.createObjectURL(file.slice(0, file.size, type));
  }

  preview() {
    const common = { src: this.url, "data-key": this.url };
    return this.kind === "image"
      ? h("img", { ...common, alt: this.name })
      : h("audio", { ...common, controls: "", "aria-label": this.name });
  }

  asPart() {
    const type = `${this.kind}_url`;
    return (this.#part ??= new Promise((resolve, reject) => {
      const reader = new FileReader();
      reader.onload = () => resolve({ type, [type]: { url: reader.result } });
      reader.onerror = () => reject(new Error(`${this.name} could not be read.`));
      reader.readAsDataURL(this.#file);
    }));
  }

  release() {
    URL.revokeObjectURL(this.url);
  }
}
