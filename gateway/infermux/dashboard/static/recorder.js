// Recording from the microphone.

export class Recorder {
  #media = null;

  get isRecording() {
    return this.#media !== null;
  }

  async start() {
    if (!navigator.mediaDevices) {
      throw new Error("A browser allows the microphone only over HTTPS, or on the gateway's own machine. Choose a file instead.");
    }
    const stream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch((error) => {
      throw new Error(`The microphone cannot be used (${error.message}). Allow it for this page, or choose a file.`);
    });
    this.discard();
    this.#media = new MediaRecorder(stream);
    this.#media.start();
  }

  // Return the recording as a file.
  async stop() {
    const media = this.#media;
    const recorded = new Promise((resolve) => (media.ondataavailable = resolve));
    this.discard();
    const { data } = await recorded;
    return new File([data], "Your recording", { type: data.type });
  }

  discard() {
    this.#media?.stop();
    for (const track of this.#media?.stream.getTracks() ?? []) track.stop();
    this.#media = null;
  }
}
