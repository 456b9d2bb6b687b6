// Runs before the page's own scripts. It records errors, and lets a test ask what was drawn.

const errors = [];
addEventListener("error", (event) => errors.push(event.message ?? "a resource failed to load"), true);
addEventListener("securitypolicyviolation", (event) => errors.push(`blocked by ${event.effectiveDirective}`));

const all = (selector) => [...document.querySelectorAll(selector)];
const texts = (selector) => all(selector).map((element) => element.textContent);
const rows = (selector) =>
  all(`${selector} tbody tr`).map((row) => [...row.cells].map((cell) => cell.textContent));
const paths = (selector) => all(selector).map((path) => path.getAttribute("d"));
const chart = (title) => `[data-chart="${title}"]`;

/** Sets a menu's position, a slider's value or a box's tick. */
function set(section, name, value) {
  const input = document.querySelector(`#${section} [name=${name}]`);
  input[{ "select-one": "selectedIndex", checkbox: "checked", range: "value" }[input.type]] = value;
  input.dispatchEvent(new Event("input"));
}

/** Presses a key in a chart, and returns the values that it then shows. */
function press(title, key) {
  all(`${chart(title)} .plot`)[0].dispatchEvent(new KeyboardEvent("keydown", { key }));
  return texts(`${chart(title)} .readout`)[0];
}

/** Replaces the document by the answers, as JSON that survives being written out as HTML. */
function answer(questions) {
  addEventListener("load", () => {
    const answers = questions.map((question) => {
      try {
        return question();
      } catch (error) {
        return String(error);
      }
    });
    if (/NaN|Infinity|undefined|null/.test(all("main")[0].innerHTML)) errors.push("a value is missing");
    setTimeout(() => {
      const escape = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
      document.documentElement.textContent = JSON.stringify([answers, errors]).replace(
        /[<>&]|[^ -~]/g,
        escape,
      );
    }, 500);
  });
}
