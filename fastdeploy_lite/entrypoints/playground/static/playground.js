// Connects the message box and the page's own buttons to the rest.

const draft = () => ({ text: byId("message").value.trim(), images: attachedPictures() });
const hasDraft = () => Boolean(draft().text || draft().images.length);

async function send() {
  await picturesRead;
  if (!hasDraft() || !ask(draft())) return;
  byId("message").value = "";
  byId("attachments").replaceChildren();
}

// Most buttons vanish when pressed, and the next thing to do is to type.
function returnFocus({ target }) {
  const button = target.closest("button");
  // On a touch screen, the keyboard would come up over the reply.
  if (!button || matchMedia("(pointer: coarse)").matches) return;
  if (!button.matches(".copy-answer, .copy-curl, .listing button") && !settingsHaveFocus()) {
    byId("message").focus();
  }
}

const settingsHaveFocus = () => byId("settings").contains(document.activeElement);

setUpSettings();
setUpPictures();
onPress(byId("send"), send);
onPress(byId("stop"), stopReply);
onPress(byId("new-chat"), () => {
  newChat();
  showSettings(false);
});
byId("show-settings").onclick = () => showSettings(!settingsShown());
byId("message").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
document.onclick = returnFocus;
document.onkeydown = ({ key }) => {
  if (key !== "Escape" || !settingsShown()) return;
  showSettings(false);
  byId("message").focus();
};
window.onbeforeunload = (event) => {
  if (turns.length || hasDraft()) event.preventDefault();
};
