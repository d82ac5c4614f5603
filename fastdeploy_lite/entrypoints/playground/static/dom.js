// Small helpers for the page's elements.

"use strict"; // for every script, since this one comes first

const byId = (id) => document.getElementById(id);
const element = (tag, properties) => Object.assign(document.createElement(tag), properties);

function showError(place, message) {
  place.textContent = message;
  place.hidden = !message;
}

const showProblem = (message) => showError(byId("problem"), message);

// A click often changes which button is under the pointer, so the second of a double click is ignored.
function onPress(button, action) {
  button.onclick = (event) => event.detail > 1 || action();
}

// Keeps `box` at its end as it or `content` changes size, unless the reader has scrolled away.
// Returns a function that goes back to the end.
function follow(box, content) {
  let following = true;
  let lastTop = 0;
  const toEnd = () => {
    following = true;
    box.scrollTop = box.scrollHeight;
    lastTop = box.scrollTop;
  };
  box.onscroll = () => {
    const gap = box.scrollHeight - box.scrollTop - box.clientHeight;
    following = box.scrollTop < lastTop ? gap < 2 : following || gap < 40;
    lastTop = box.scrollTop;
  };
  const observer = new ResizeObserver(() => following && toEnd());
  observer.observe(box);
  observer.observe(content);
  return toEnd;
}

// Browsers lend navigator.clipboard only to HTTPS and localhost.
function copyWithoutClipboard(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return copied;
}

function copyOnPress(button, text) {
  const label = button.textContent;
  button.onclick = async () => {
    const written = await navigator.clipboard?.writeText(text()).then(() => true, () => false);
    button.textContent = written || copyWithoutClipboard(text()) ? "Copied" : "The browser refused";
    setTimeout(() => (button.textContent = label), 1500);
  };
}
