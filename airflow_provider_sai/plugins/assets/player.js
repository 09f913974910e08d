// The player for a turn's steps and screenshots.

const STEP_INTERVAL_MS = 1200;
// Key repeat must not fetch the screenshot of every intermediate step.
const SCREENSHOT_DEBOUNCE_MS = 90;

const player = {
  index: 0,
  playbackTimer: null,
  screenshotTimer: null,

  get steps() {
    return [...(findElement("#steps")?.children ?? [])];
  },

  open() {
    this.pause();
    if (!this.steps.length) return;
    const image = findElement("figure img");
    image.onload = () => {
      image.className = "";
      const nextUrl = this.getScreenshotUrl(this.steps[this.index + 1]);
      if (nextUrl) new Image().src = nextUrl;
    };
    image.onerror = () => this.showPlaceholder("The screenshot could not be loaded.");
    this.showStep(Number(findElement("#player").dataset.initialStep));
  },

  showStep(requestedIndex) {
    const steps = this.steps;
    this.index = Math.max(0, Math.min(requestedIndex, steps.length - 1));
    const step = steps[this.index];
    findElement("#step").replaceChildren(step.querySelector("template").content.cloneNode(true));
    localizeTimes(findElement("#step"));
    this.highlightStep();
    this.showScreenshot(step);

    // scrollIntoView would also scroll Airflow's page.
    const list = findElement("#steps");
    const top = step.offsetTop - list.scrollTop;
    if (top < 0 || top + step.offsetHeight > list.clientHeight) {
      list.scrollTop = step.offsetTop - (list.clientHeight - step.offsetHeight) / 2;
    }
  },

  highlightStep() {
    const steps = this.steps;
    for (const marked of document.querySelectorAll(".current")) marked.classList.remove("current");
    steps[this.index].classList.add("current");
    findElement("#ticks").children[this.index].classList.add("current");
    findElement("#position").textContent = `${this.index + 1} of ${steps.length}`;
    const slider = Object.assign(findElement(".timeline input"), { max: steps.length - 1, value: this.index });
    slider.ariaValueText = findElement("#position").textContent;
  },

  getScreenshotUrl(step) {
    return step?.dataset.screenshot && step.dataset.screenshot + (document.body.dataset.query ?? "");
  },

  showScreenshot(step) {
    clearTimeout(this.screenshotTimer);
    const url = this.getScreenshotUrl(step);
    if (!url) return this.showPlaceholder("There is no screenshot of this step.");
    const image = findElement("figure img");
    const alt = "final" in step.dataset ? "The screen when the turn ended" : "The screen before this step";
    image.className = "loading";
    this.screenshotTimer = setTimeout(() => {
      Object.assign(image, { src: url, alt, className: "loading", hidden: false });
      findElement("figcaption").textContent = alt;
    }, SCREENSHOT_DEBOUNCE_MS);
  },

  showPlaceholder(message) {
    findElement("figure img").hidden = true;
    findElement("figure img").removeAttribute("src");
    findElement("figcaption").textContent = message;
  },

  seek(index) {
    this.pause();
    this.showStep(index);
  },

  pause() {
    clearInterval(this.playbackTimer);
    this.playbackTimer = null;
    findElement("[data-command=play]")?.setAttribute("aria-pressed", "false");
  },

  /** Apply the steps of a refreshed page. Advance to the newest step, unless the user is browsing the list. */
  update(updated) {
    if (updated.dataset.turn === undefined || updated.dataset.turn !== findElement("#player").dataset.turn) {
      findElement("#player").replaceWith(updated);
      return this.open();
    }
    const [list, count] = [findElement("#steps"), this.steps.length];
    const isListAtEnd = list.scrollHeight - list.scrollTop - list.clientHeight < 20;
    const wasAtEnd = this.index === count - 1 && isListAtEnd && !list.matches(":hover");
    for (const id of ["#steps", "#ticks", "#failures"]) patchNode(findElement(id), updated.querySelector(id));
    if ((wasAtEnd && this.steps.length > count) || this.index >= this.steps.length) {
      this.showStep(findElement(".banner.danger") ? Number(updated.dataset.initialStep) : Infinity);
    } else {
      this.highlightStep();
    }
  },
};

const commands = {
  previous: () => player.seek(player.index - 1),
  next: () => player.seek(player.index + 1),
  first: () => player.seek(0),
  last: () => player.seek(Infinity),
  zoom: () => findElement("#player").classList.toggle("zoomed"),
  failed() {
    const failed = player.steps.flatMap((step, index) => (step.matches(".failed") ? [index] : []));
    if (failed.length) player.seek(failed.find((index) => index > player.index) ?? failed[0]);
  },
  play() {
    if (player.playbackTimer) return player.pause();
    const isAtEnd = () => player.index === player.steps.length - 1;
    if (isAtEnd()) player.showStep(0);
    findElement("[data-command=play]").setAttribute("aria-pressed", "true");
    player.playbackTimer = setInterval(() => (isAtEnd() ? player.pause() : player.showStep(player.index + 1)), STEP_INTERVAL_MS);
  },
};
const KEY_BINDINGS = { ArrowLeft: "previous", ArrowRight: "next", Home: "first", End: "last", " ": "play", f: "failed", z: "zoom" };

function addPlayerListeners() {
  document.addEventListener("click", ({ target, detail }) => {
    const button = target.closest("button");
    if (!button?.closest("#player")) return;
    if (button.dataset.command) commands[button.dataset.command]();
    else player.seek(player.steps.indexOf(button.parentElement));
    // After a mouse click, Space should play rather than press the same button again.
    if (detail) button.blur();
  });
  document.addEventListener("input", ({ target }) => player.seek(Number(target.value)));
  document.addEventListener("keydown", (event) => {
    const command = commands[KEY_BINDINGS[event.key] ?? KEY_BINDINGS[event.key.toLowerCase()]];
    const hasModifier = event.altKey || event.ctrlKey || event.metaKey;
    const pressesButton = event.key === " " && event.target.matches("button");
    if (!command || hasModifier || pressesButton || !player.steps.length) return;
    event.preventDefault();
    command();
  });
}

document.addEventListener("DOMContentLoaded", () => {
  if (!findElement("#player")) return;
  player.open();
  addPlayerListeners();
});
